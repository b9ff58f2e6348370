import pickle

import pytest

import tvm_kernels as tk


@pytest.fixture(params=[24, (3, 24)], ids=str)
def norms(request, torch, torch_host):
    """Ours, PyTorch's with the same weight, and an input."""
    ours, theirs = (
        kind(request.param, device=torch_host.device) for kind in (tk.nn.RMSNorm, torch.nn.RMSNorm)
    )
    theirs.weight.copy_(ours.weight.normal_())
    return ours, theirs, torch.randn(5, 3, 24, device=torch_host.device) / 1000


def gradient(torch, norm, x, of):
    norm.weight.requires_grad_(of == "weight")
    x.requires_grad_(of == "x")
    with torch.enable_grad():
        return torch.autograd.grad(norm(x).sum(), x if of == "x" else norm.weight)


@pytest.mark.parametrize("of", ["x", "weight"])
def test_gradients_are_pytorchs(torch, norms, launches, of):
    ours, theirs, x = norms
    torch.testing.assert_close(gradient(torch, ours, x, of), gradient(torch, theirs, x, of))
    assert not launches


def test_the_kernel_runs_where_no_gradient_is_needed(torch, norms, launches):
    ours, theirs, x = norms
    torch.testing.assert_close(ours(x), theirs(x))
    with torch.enable_grad():
        torch.testing.assert_close(ours.requires_grad_(False)(x), theirs(x))
    assert launches == {"rms_norm": 2}


def test_a_symbolic_trace_keeps_the_kernel_and_the_gradient(torch, norms, launches):
    ours, theirs, x = norms
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(ours))
    torch.testing.assert_close(pickle.loads(pickle.dumps(traced))(x), theirs(x))
    assert launches == {"rms_norm": 1}
    traced = torch.fx.symbolic_trace(ours)
    torch.testing.assert_close(gradient(torch, traced, x, "x"), gradient(torch, theirs, x, "x"))
    with pytest.raises(ValueError, match="RMSNorm: x has shape"):
        traced(x[..., 1:])
