"""Small random configurations of the real classes, and a count of what runs."""

import collections

import pytest

from tvm_kernels._operator import OPERATORS

SIZES = {"hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "vocab_size": 99}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
BLOCKS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}


@pytest.fixture
def launches(monkeypatch):
    """How often each operator has run."""
    counts = collections.Counter()
    for name, op in OPERATORS.items():

        def counted(*args, name=name, function=op.function):
            counts[name] += 1
            function(*args)

        monkeypatch.setattr(op, "function", counted)
        monkeypatch.setattr(op, "runners", {})  # A shortcut keeps the function that it was given.
    return counts


@pytest.fixture
def torch(module):
    """On one thread: on busy cores, threads wait for each other longer than they compute."""
    torch = module("torch")
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield torch
    torch.set_num_threads(threads)


@pytest.fixture
def build(module, torch, torch_host):
    transformers = module("transformers")

    def build(family, attention="eager"):
        tokens = {"pad_token_id": 0, "eos_token_id": None, "attn_implementation": attention}
        if family == "T5":
            sizes = {"d_model": 64, "d_ff": 88, "d_kv": 16, "num_layers": 2, "vocab_size": 99}
            config = transformers.T5Config(
                **sizes, **tokens, feed_forward_proj="gated-gelu", decoder_start_token_id=0
            )
            model = transformers.T5ForConditionalGeneration(config)
        else:
            extra = {"sliding_window": 7} if family in ("Mistral", "Gemma2") else {}
            extra |= {"attn_logit_softcapping": 1.0} if family == "Gemma2" else {}
            config = getattr(transformers, f"{family}Config")(
                **SIZES, **HEADS, **tokens, **extra, initializer_range=0.3
            )
            model = getattr(transformers, f"{family}ForCausalLM")(config)
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) / 4 * ("norm" in name)
        return model.to(torch_host.device).eval()

    return build


def ltx(diffusers, torch):
    model = diffusers.LTXVideoTransformer3DModel(
        8, 8, **BLOCKS, cross_attention_dim=64, caption_channels=16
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
        diffusers.WanTransformer3DModel(**BLOCKS, **sizes),
        inputs,
        {"timestep": 1, "qk_norm": 8, "block": 2},
    )


def wan_with_a_timestep_per_token(diffusers, torch):
    return wan(diffusers, torch, [range(12), range(500, 512)])


def flux(diffusers, torch):
    sizes = {"in_channels": 8, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(
        **BLOCKS, **sizes, num_single_layers=2, axes_dims_rope=(8, 12, 12)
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


@pytest.fixture
def build_diffusion(module, torch, torch_host):
    """Gives a model, a function that runs it or a copy, and what a patch should replace."""
    makers = {f.__name__: f for f in (ltx, wan, wan_with_a_timestep_per_token, flux)}

    def build(family):
        model, inputs, replaced = makers[family](module("diffusers"), torch)
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) / 4 * (parameter.ndim == 1 and "norm" in name)

        def place(x, weight):
            if not torch.is_tensor(x):
                return x
            return x.to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)

        def run(model, **changed):
            weight = model.proj_out.weight
            return model(**{n: place(x, weight) for n, x in (inputs | changed).items()}).sample

        return model.to(torch_host.device).eval(), run, replaced

    return build
