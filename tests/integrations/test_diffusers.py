"""Small random configurations of the real classes."""

import functools

import pytest

import tvm_kernels as tk

HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}


def ltx(diffusers, torch):
    model = diffusers.LTXVideoTransformer3DModel(
        8, 8, **HEADS, cross_attention_dim=64, caption_channels=16
    )
    inputs = {
        "hidden_states": torch.randn(2, 24, 8),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "encoder_attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]),
        "timestep": torch.tensor([10, 900]),
        **{"num_frames": 2, "height": 3, "width": 4},
    }
    return model, inputs, {"timestep": 1, "qk_norm": 8, "block": 2}


def wan(diffusers, torch, timestep=(10, 900)):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 32, "ffn_dim": 48}
    inputs = {
        "hidden_states": torch.randn(2, 4, 2, 4, 6),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "timestep": torch.tensor(timestep),
    }
    return (
        diffusers.WanTransformer3DModel(**HEADS, **sizes),
        inputs,
        {"timestep": 1, "qk_norm": 8, "block": 2},
    )


def wan_with_a_timestep_per_token(diffusers, torch):
    return wan(diffusers, torch, [range(12), range(500, 512)])


def flux(diffusers, torch):
    sizes = {"in_channels": 8, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(
        **HEADS, **sizes, num_single_layers=2, axes_dims_rope=(8, 12, 12)
    )
    inputs = {
        "hidden_states": torch.randn(2, 24, 8),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.tensor([0.125, 0.875]),
        "img_ids": torch.randint(0, 9, (24, 3)),
        "txt_ids": torch.zeros(5, 3),
    }
    return model, inputs, {"timestep": 1, "qk_norm": 12, "block": 4, "modulation": 7}


@pytest.fixture(params=[ltx, wan, wan_with_a_timestep_per_token, flux])
def case(request, module, torch, torch_host):
    model, inputs, replaced = request.param(module("diffusers"), torch)
    for name, parameter in model.named_parameters():
        parameter += torch.randn_like(parameter) / 4 * (parameter.ndim == 1 and "norm" in name)
    model = model.to(torch_host.device).eval()

    def run():
        moved = {n: x.to(model.device) if torch.is_tensor(x) else x for n, x in inputs.items()}
        cast = {
            n: x.to(model.dtype)
            for n, x in moved.items()
            if torch.is_tensor(x) and x.is_floating_point()
        }
        return model(**moved | cast).sample

    return model, run, replaced


def test_float32_agrees_until_undone(torch, case, launches):
    model, run, replaced = case
    before = run()
    with tk.integrations.diffusers.patch(model) as patch:
        assert patch.replaced == replaced
        torch.testing.assert_close(run(), before, rtol=0, atol=2e-4)
    counts = dict(launches)
    assert {
        "timestep_embedding",
        "rms_norm",
        "norm_modulate",
        "gate_add_norm_modulate",
        "residual_gate_add",
    } == set(counts)
    assert torch.equal(run(), before) and launches == counts


def test_later_hooks_on_fused_norms_are_honoured(torch, case):
    model, run, _ = case
    with tk.integrations.diffusers.patch(model):
        for name, module in model.named_modules():
            if name.endswith("norm2"):
                module.forward = lambda x, forward=module.forward: forward(x) / 2
        patched = run()
    torch.testing.assert_close(patched, run(), rtol=0, atol=2e-4)


def test_a_patched_model_compiles(torch, case):
    model, run, _ = case
    before, graphs = run(), []
    tk.integrations.diffusers.patch(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend=lambda graph, _: (graphs.append(graph.code), graph)[1])
    torch.testing.assert_close(run(), before, rtol=0, atol=2e-4)
    assert "tvm_kernels.gate_add_norm_modulate" in graphs[0]


def test_bfloat16_rounds_as_the_eager_model_does(torch, case):
    model, run, _ = case
    exact = run()
    model.bfloat16()
    eager = run()
    # Its own timestep embedding is less exact than ours, which would hide what is tested here.
    for module in model.modules():
        if type(module).__name__ == "Timesteps":
            module.forward = functools.partial(module.forward)
    assert "timestep" not in tk.integrations.diffusers.patch(model).replaced
    assert (run() - eager).float().norm() < (eager - exact).norm() / 4
