"""A later PyTorch may lack any of its private names that we use."""

import pytest
from programs import python

# The names are hidden only while this package looks for them, as PyTorch still needs them.
HIDING = """
import contextlib, sys, numpy, pytest, torch, torch._inductor.lowering
from torch.autograd import forward_ad

@contextlib.contextmanager
def hidden(owner, *names):
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.delattr(owner, name)
        yield

def assert_calls_are_right(tk):
    x, weight = torch.randn(3, 64, device=sys.argv[1]), torch.randn(64, device=sys.argv[1])
    expected = torch.nn.functional.rms_norm(x, [64], weight, 1e-6)
    torch.testing.assert_close(tk.rms_norm(x, weight), expected)
    torch.testing.assert_close(tk.rms_norm(x.cpu(), weight.cpu().numpy()), expected.cpu())
    out = torch.zeros_like(x)
    assert tk.rms_norm(x, weight, out=out) is out and out._version > 0
    torch.testing.assert_close(out, expected)
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda a: tk.rms_norm(a, weight))(x + 1)
    torch.testing.assert_close(traced(x), expected)
    with pytest.raises(RuntimeError, match="forward only"):
        torch.func.jvp(tk.rms_norm, (x,), (x,))
    with pytest.raises(RuntimeError, match="forward only"), forward_ad.dual_level():
        tk.rms_norm(forward_ad.make_dual(x, x))

def path():
    from tvm_kernels import _hardware
    return _hardware.describe()["PyTorch calls"]
"""

WATCHERS = """
names = "_len_torch_dispatch_stack _are_functorch_transforms_active _is_tracing DispatchKey"
with hidden(torch._C, *names.split(), "_dispatch_tls_is_dispatch_key_included"):
    with hidden(forward_ad, "_current_level"):
        import tvm_kernels as tk, tvm_kernels._frameworks.torch_
assert_calls_are_right(tk)
assert path().startswith("through the dispatcher")
"""

OTHERS = """
torch.__version__ = type(torch.__version__)("2.99.0")
with hidden(torch._C, "_increment_version"):
    with hidden(torch.nn.modules.module, "_global_forward_hooks", "_global_forward_pre_hooks"):
        import tvm_kernels as tk, tvm_kernels._frameworks.torch_, tvm_kernels.integrations._guards
assert not tk.integrations._guards.are_plain(torch.nn.Identity(), {})
with hidden(torch._C._dynamo.guards, "_empty_strided_cpu", "_empty_strided_cuda"):
    tk.rms_norm(torch.ones(1))
assert_calls_are_right(tk)
assert path().startswith("in the library")

def write(buffer, x):
    tk.rms_norm(x, eps=0, out=buffer[:, 1])

buffer = torch.zeros(5, 2, 3, 4, device=sys.argv[1])
with hidden(torch._inductor.lowering, "register_lowering"):
    with pytest.raises(RuntimeError, match="rms_norm: out is a view at a symbolic offset"):
        torch.compile(write, dynamic=True, fullgraph=True)(buffer, buffer[:, 0] + 1)
assert not buffer.any()
torch.compile(write, dynamic=False, fullgraph=True, backend="aot_eager")(buffer, buffer[:, 0] + 1)
assert (buffer[:, 0] == 0).all() and (buffer[:, 1] == 1).all()
"""


@pytest.mark.parametrize("script", [WATCHERS, OTHERS], ids=["watchers", "others"])
def test_calls_stay_right_without_them(torch_host, script):
    python("-c", HIDING + script, torch_host.device)
