"""The forward passes of diffusers' transformer blocks, with the glue between their layers fused.

Each has the parameters of the method that it replaces, and rounds as that does.
"""

from typing import Any

import torch

from ._glue import add, add_modulate, modulate
from ._guards import serves

_FLOAT16_MAX = 65504


def _is_plain(x: Any, *alike: Any) -> bool:
    """Autocast gives each layer a dtype of its own."""
    return serves(x, *alike) and not torch.is_autocast_enabled(x.device.type)


def ltx(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    encoder_attention_mask: Any = None,
) -> Any:
    x, table = hidden_states, block.scale_shift_table
    if not _is_plain(x, temb, table, block.norm1.weight, block.norm2.weight):
        return NotImplemented
    shift, scale, gate, *late = (table + temb.unflatten(2, table.shape)).unbind(2)
    h = modulate(x, scale, shift, block.norm1)
    update = block.attn1(
        hidden_states=h, encoder_hidden_states=None, image_rotary_emb=image_rotary_emb
    )
    x = add(x, update, gate)
    update = block.attn2(
        x,
        encoder_hidden_states=encoder_hidden_states,
        image_rotary_emb=None,
        attention_mask=encoder_attention_mask,
    )
    shift, scale, gate = late
    h, x = add_modulate(x, update, None, scale, shift, block.norm2)
    return add(x, block.ff(h), gate)


def wan(
    block: Any, hidden_states: Any, encoder_hidden_states: Any, temb: Any, rotary_emb: Any
) -> Any:
    x = hidden_states
    if not _is_plain(x) or block.scale_shift_table.device != x.device:
        return NotImplemented
    per_token = temb if temb.ndim == 4 else temb[:, None]
    shift, scale, gate, *late = (block.scale_shift_table + per_token.float()).unbind(2)
    h = modulate(x, scale, shift, block.norm1, "once")
    update = block.attn1(h, None, None, rotary_emb)
    if isinstance(block.norm2, torch.nn.Identity):
        h = x = add(x, update, gate)
    else:
        h, x = add_modulate(x, update, gate, None, None, block.norm2, "once")
    update = block.attn2(h, encoder_hidden_states, None, None)
    shift, scale, gate = late
    h, x = add_modulate(x, update, None, scale, shift, block.norm3, "once")
    return add(x, block.ffn(h), gate)


def _within_float16(x: Any) -> Any:
    return x.clip(-_FLOAT16_MAX, _FLOAT16_MAX) if x.dtype == torch.float16 else x


def _flux_stream(x: Any, update: Any, modulation: list[Any], norm: Any, feed_forward: Any) -> Any:
    gate, shift, scale, late_gate = (values[:, None] for values in modulation)
    h, x = add_modulate(x, update, gate, scale, shift, norm)
    return add(x, feed_forward(h), late_gate)


def flux(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    image, text = hidden_states, encoder_hidden_states
    if not _is_plain(image, text, temb):
        return NotImplemented
    image_in, *image_modulation = block.norm1(image, emb=temb)
    text_in, *text_modulation = block.norm1_context(text, emb=temb)
    image_update, text_update, *adapters = block.attn(
        hidden_states=image_in,
        encoder_hidden_states=text_in,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = _flux_stream(image, image_update, image_modulation, block.norm2, block.ff)
    text = _flux_stream(text, text_update, text_modulation, block.norm2_context, block.ff_context)
    return _within_float16(text), image + adapters[0] if adapters else image


def flux_single(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    if not _is_plain(hidden_states, encoder_hidden_states, temb):
        return NotImplemented
    x, cut = (
        torch.cat([encoder_hidden_states, hidden_states], dim=1),
        encoder_hidden_states.shape[1],
    )
    h, gate = block.norm(x, emb=temb)
    hidden = block.act_mlp(block.proj_mlp(h))
    attended = block.attn(
        hidden_states=h, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {})
    )
    update = block.proj_out(torch.cat([attended, hidden], dim=2))
    x = _within_float16(add(x, update, gate[:, None]))
    return x[:, :cut], x[:, cut:]


def _modulated(module: Any, x: Any, scale: Any, shift: Any) -> Any:
    return modulate(x, scale[:, None], shift[:, None], module.norm)


def ada_zero(
    module: Any,
    x: Any,
    timestep: Any = None,
    class_labels: Any = None,
    hidden_dtype: Any = None,
    emb: Any = None,
) -> Any:
    if module.emb is not None or not _is_plain(x, emb):
        return NotImplemented
    shift, scale, *rest = module.linear(module.silu(emb)).chunk(6, dim=1)
    return _modulated(module, x, scale, shift), *rest


def ada_zero_single(module: Any, x: Any, emb: Any = None) -> Any:
    if not _is_plain(x, emb):
        return NotImplemented
    shift, scale, gate = module.linear(module.silu(emb)).chunk(3, dim=1)
    return _modulated(module, x, scale, shift), gate


def ada_continuous(module: Any, x: Any, conditioning_embedding: Any) -> Any:
    if not _is_plain(x, conditioning_embedding, module.norm.weight):
        return NotImplemented
    return _modulated(
        module, x, *module.linear(module.silu(conditioning_embedding)).chunk(2, dim=1)
    )
