"""The blocks of diffusers' models at real shapes, with random weights: patched and unpatched."""

import copy
import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tvm_kernels as tk

from .case import OURS, Call, Case, Inputs, Parts, Target

_LISTS_OF_BLOCKS = ("blocks", "layers", "transformer_blocks", "single_transformer_blocks")


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    #: Of the residual stream, without the text: batch, tokens and width.
    shape: tuple[int, int, int]
    class_name: str
    #: What differs from the class's defaults. It leaves few blocks.
    config: dict[str, Any]
    inputs: Callable[[], dict[str, Any]]
    targets: tuple[Target, ...] = (Target("eager", 1.0),)


def _noise(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16)


def _usual(latent: tuple[int, ...], text: tuple[int, int], **others: Any) -> dict[str, Any]:
    batch = latent[0]
    return {
        "hidden_states": _noise(*latent),
        "encoder_hidden_states": _noise(batch, *text),
        "timestep": torch.rand(batch),
        **others,
    }


def _padding(batch: int, tokens: int) -> Any:
    return (torch.arange(tokens) < tokens // 2).expand(batch, -1).bfloat16()


def _flux(channels: int, text_width: int, axes: int, **others: Any) -> dict[str, Any]:
    ids = {"img_ids": torch.randint(64, (4096, axes)), "txt_ids": torch.zeros(512, axes)}
    return _usual((1, 4096, channels), (512, text_width), **ids, **others)


def _hunyuan_video() -> dict[str, Any]:
    text = {"encoder_attention_mask": _padding(1, 256), "pooled_projections": _noise(1, 768)}
    return _usual((1, 16, 16, 68, 120), (256, 4096), guidance=_noise(1), **text)


def _cogvideox() -> dict[str, Any]:
    angles = 7 * torch.rand(17550, 32).repeat_interleave(2, dim=1)
    return _usual((2, 13, 16, 60, 90), (226, 4096), image_rotary_emb=(angles.cos(), angles.sin()))


def _ltx(height: int, width: int, text: tuple[int, int]) -> dict[str, Any]:
    grid = {"num_frames": 16, "height": height, "width": width}
    mask = _padding(2, text[0])
    return _usual((2, 16 * height * width, 128), text, encoder_attention_mask=mask, **grid)


def _ltx2() -> dict[str, Any]:
    return _ltx(16, 24, (1024, 3840)) | {
        "audio_hidden_states": _noise(2, 126, 128),
        "audio_encoder_hidden_states": _noise(2, 1024, 3840),
        "audio_encoder_attention_mask": _padding(2, 1024),
        "audio_num_frames": 126,
    }


_ONE, _ONE_OF_EACH = {"num_layers": 1}, {"num_layers": 1, "num_single_layers": 1}

MODELS = (
    Model(
        "Wan",
        (1, 32760, 1536),
        "WanTransformer3DModel",
        _ONE | {"num_attention_heads": 12, "ffn_dim": 8960},
        lambda: _usual((1, 16, 21, 60, 104), (512, 4096)),
        (Target("eager", 1.3), Target("torch.compile", 1.1)),
    ),
    Model(
        "CogVideoX",
        (2, 17550, 3072),
        "CogVideoXTransformer3DModel",
        _ONE | {"num_attention_heads": 48, "use_rotary_positional_embeddings": True},
        _cogvideox,
    ),
    Model(
        "Flux",
        (1, 4096, 3072),
        "FluxTransformer2DModel",
        _ONE_OF_EACH,
        lambda: _flux(64, 4096, 3, pooled_projections=_noise(1, 768)),
    ),
    Model(
        "Flux 2",
        (1, 4096, 6144),
        "Flux2Transformer2DModel",
        _ONE_OF_EACH,
        lambda: _flux(128, 15360, 4, guidance=_noise(1)),
    ),
    Model(
        "HunyuanVideo",
        (1, 32640, 3072),
        "HunyuanVideoTransformer3DModel",
        _ONE_OF_EACH,
        _hunyuan_video,
    ),
    Model(
        "LTX-Video",
        (2, 8160, 2048),
        "LTXVideoTransformer3DModel",
        _ONE,
        lambda: _ltx(17, 30, (128, 4096)),
    ),
    Model(
        "LTX-2",
        (2, 6144, 4096),
        "LTX2VideoTransformer3DModel",
        _ONE | {"rope_type": "split"},
        _ltx2,
    ),
    Model(
        "Qwen-Image",
        (1, 6889, 3072),
        "QwenImageTransformer2DModel",
        _ONE,
        lambda: _usual((1, 6889, 64), (128, 3584), img_shapes=[[(1, 83, 83)]]),
    ),
    Model(
        "SD3.5",
        (2, 4096, 2432),
        "SD3Transformer2DModel",
        # The last block leaves out most of the text's work.
        {"num_layers": 2, "num_attention_heads": 38, "caption_projection_dim": 2432}
        | {"qk_norm": "rms_norm"},
        lambda: _usual((2, 16, 128, 128), (333, 4096), pooled_projections=_noise(2, 2048)),
    ),
    Model(
        "Z-Image",
        (1, 4096, 3840),
        "ZImageTransformer2DModel",
        {"n_layers": 1, "n_refiner_layers": 0},
        lambda: {"x": [_noise(16, 1, 128, 128)], "t": _noise(1), "cap_feats": [_noise(128, 2560)]},
    ),
)


def _inputs(device: str, model: Model) -> Inputs:
    """The first block of each kind, with the arguments that its model gives it."""
    with torch.device(device):
        whole = getattr(importlib.import_module("diffusers"), model.class_name)(**model.config)
        inputs = model.inputs()
    # As `from_pretrained` has it.
    for name, parameter in whole.named_parameters():
        if {*name.split(".")}.isdisjoint(whole._keep_in_fp32_modules or ()):
            parameter.data = parameter.data.bfloat16()
    blocks = [getattr(whole, name)[0] for name in _LISTS_OF_BLOCKS if hasattr(whole, name)]
    calls: list[Any] = []
    hooks = [
        block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
        for block in blocks
    ]
    whole.to(device).eval()(**inputs)
    for hook in hooks:
        hook.remove()
    return Inputs(blocks=torch.nn.ModuleList(blocks), calls=calls)


def _run(blocks: Any, calls: list[Any]) -> Parts:
    parts = Parts()
    for block, (args, kwargs) in zip(blocks, calls, strict=True):
        result = block(*args, **kwargs)
        parts += result if isinstance(result, tuple) else [result]
    return parts


def _contender(a: Inputs, is_patched: bool = False, is_compiled: bool = False) -> Call:
    blocks = copy.deepcopy(a.blocks)
    if is_patched:
        tk.integrations.diffusers.patch(blocks)
    for block in blocks if is_compiled else ():
        block.compile(dynamic=False, fullgraph=True)
    return lambda: _run(blocks, a.calls)


def case(device: str, model: Model) -> Case:
    patched = functools.partial(_contender, is_patched=True)
    contenders: dict[str, Any] = {OURS: patched, "eager": _contender}
    others = {}
    if any(target.against == "torch.compile" for target in model.targets):
        contenders["torch.compile"] = functools.partial(_contender, is_compiled=True)
        others["torch.compile, patched"] = functools.partial(patched, is_compiled=True)
    batch, tokens, width = model.shape
    return Case(
        "diffusion",
        f"patched {model.name} block, {batch}x{tokens}x{width}",
        device,
        make=functools.partial(_inputs, device, model),
        expected=lambda a: _run(a.blocks, a.calls),
        contenders=contenders,
        others=others,
        bytes=2 * 2 * batch * tokens * width,
        targets=model.targets,
        clock="one graph",
    )


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("diffusers"):
        yield from (case("cuda", model) for model in MODELS)
