"""What diffusers' attention processors compute, with norms and rotations fused.

Each has the parameters of the `__call__` that it replaces, and calls the same layers.
"""

from typing import Any

import torch

from ._heads import Rotation, attend, heads, is_ours

_WAN_TEXT_TOKENS = 512


def _from_pairs(tables: Any, x: Any, dtype: Any = torch.float32) -> tuple[Any, ...]:
    """diffusers has each angle twice, once for either channel of its pair."""
    cos, sin = tables
    return torch.stack([cos[..., ::2], sin[..., 1::2]]).to(x.device, dtype).unbind()


def _shared(tables: Any, x: Any) -> Rotation | None:
    """From `[S, D]`."""
    if tables is None:
        return None
    cos, sin = _from_pairs(tables, x)
    return Rotation(cos[None, :, None], sin[None, :, None])


def _per_head(attn: Any, tables: Any, x: Any, kind: str = "interleaved") -> Rotation | None:
    """From `[B, S, H * D]`, or if split, from `[B, H, S, D / 2]`."""
    if tables is None:
        return None
    if kind == "split":
        cos, sin = (table.float().transpose(1, 2) for table in tables)
    else:
        cos, sin = (table.unflatten(-1, (attn.heads, -1)) for table in _from_pairs(tables, x))
    return Rotation(cos, sin, kind != "split")


def _complex(table: Any) -> Rotation:
    """From `[B, S, D / 2]`."""
    cos, sin = torch.view_as_real(table[:, :, None]).float().movedim(-1, 0).contiguous().unbind()
    return Rotation(cos, sin)


def _projected(attn: Any, x: Any, is_text: bool = False, is_fused: bool = False) -> Any:
    if is_fused:
        return (attn.to_added_qkv if is_text else attn.to_qkv)(x).chunk(3, dim=-1)
    if is_text:
        return attn.add_q_proj(x), attn.add_k_proj(x), attn.add_v_proj(x)
    return attn.to_q(x), attn.to_k(x), attn.to_v(x)


def _stream(attn: Any, qkv: Any, shape: Any, rotation: Any, norms: str = "norm") -> list[Any]:
    """q, k and v of one stream of tokens, with a norm for each head. `shape` is (H, D)."""
    q, k, v = (x.unflatten(-1, shape) for x in qkv)
    return [heads(attn, f"{norms}_q", q, rotation), heads(attn, f"{norms}_k", k, rotation), v]


def _stream_heads_first(attn: Any, qkv: Any, rotation: Any, norms: str = "norm") -> list[Any]:
    """The same, for norms whose hooks expect `[B, H, S, D]`."""

    def prepared(x: Any, name: str) -> Any:
        norm = getattr(attn, name)
        if norm is None or is_ours(attn, name):
            return heads(attn, name, x, rotation)
        return heads(attn, "", norm(x.transpose(1, 2)).transpose(1, 2), rotation)

    q, k, v = (x.unflatten(-1, (attn.heads, -1)) for x in qkv)
    return [prepared(q, f"{norms}_q"), prepared(k, f"{norms}_k"), v]


def _joined(first: list[Any], second: list[Any]) -> list[Any]:
    return [torch.cat(pair, dim=1) for pair in zip(first, second, strict=True)]


def _out(attn: Any, x: Any) -> Any:
    for layer in attn.to_out:
        x = layer(x)
    return x


def _both_out(attn: Any, image: Any, text: Any) -> tuple[Any, Any]:
    """PyTorch adds a bias within the product only if the input is contiguous."""
    if attn.to_out is not None:
        image = _out(attn, image.contiguous())
    return image, text if attn.to_add_out is None else attn.to_add_out(text.contiguous())


def _text_then_image(attn: Any, text: list[Any], image: list[Any], mask: Any) -> tuple[Any, Any]:
    q, k, v = _joined(text, image)
    o, cut = attend(attn, q, k, v, mask), text[0].shape[1]
    return _both_out(attn, o[:, cut:], o[:, :cut])


def _expanded(attn: Any, mask: Any, keys: Any) -> Any:
    """diffusers copies a mask for each head. One that broadcasts is quicker to apply."""
    if mask is None:
        return None
    batch, length = keys.shape[:2]
    if mask.ndim in (2, 3) and mask.shape[0] == batch and mask.shape[-1] == length:
        return mask.reshape(batch, 1, -1, length)
    mask = attn.prepare_attention_mask(mask, length, batch)
    return mask.view(batch, attn.heads, -1, mask.shape[-1])


def flux(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
) -> Any:
    x, text, is_fused = hidden_states, encoder_hidden_states, attn.fused_projections
    if (text is None) != (attn.added_kv_proj_dim is None):
        return NotImplemented
    shape, rotation = (-1, attn.head_dim), _shared(image_rotary_emb, x)
    qkv = _projected(attn, x, is_fused=is_fused)
    if text is None:
        q, k, v = _stream(attn, qkv, shape, rotation)
        return attend(attn, q, k, v, attention_mask)
    cut = text.shape[1]
    image = _stream(attn, qkv, shape, rotation and rotation.of(slice(cut, None)))
    qkv = _projected(attn, text, is_text=True, is_fused=is_fused)
    text = _stream(attn, qkv, shape, rotation and rotation.of(slice(cut)), "norm_added")
    return _text_then_image(attn, text, image, attention_mask)


def flux2(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
) -> Any:
    if encoder_hidden_states is None:
        return NotImplemented
    return flux(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


def flux2_single(
    attn: Any, hidden_states: Any, attention_mask: Any = None, image_rotary_emb: Any = None
) -> Any:
    both = attn.to_qkv_mlp_proj(hidden_states)
    # Under tensor parallelism, this process has the same share of either part.
    widths = 3 * attn.inner_dim, attn.mlp_hidden_dim * attn.mlp_mult_factor
    cut = both.shape[-1] * widths[0] // sum(widths)
    rotation = _shared(image_rotary_emb, both)
    q, k, v = _stream(attn, both[..., :cut].chunk(3, dim=-1), (-1, attn.head_dim), rotation)
    o = attend(attn, q, k, v, attention_mask)
    return attn.to_out(torch.cat([o, attn.mlp_act_fn(both[..., cut:])], dim=-1))


def qwen_image(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    encoder_hidden_states_mask: Any = None,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
) -> Any:
    x, text, mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
    if text is None or attention_mask is not None:
        return NotImplemented
    if mask is not None:
        mask = torch.cat([mask, mask.new_ones(x.shape[:2], dtype=torch.bool)], dim=1)[:, None, None]
    tables = image_rotary_emb or (None, None)
    rotations = [None if table is None else _complex(table[None]) for table in tables]
    shape = -1, attn.inner_dim // attn.heads
    image = _stream(attn, _projected(attn, x), shape, rotations[0])
    text = _stream(attn, _projected(attn, text, is_text=True), shape, rotations[1], "norm_added")
    return _text_then_image(attn, text, image, mask)


def z_image(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    freqs_cis: Any = None,
) -> Any:
    rotation, mask = None if freqs_cis is None else _complex(freqs_cis), attention_mask
    q, k, v = _stream(attn, _projected(attn, hidden_states), (attn.heads, -1), rotation)
    mask = mask[:, None, None] if mask is not None and mask.ndim == 2 else mask
    return _out(attn, attend(attn, q, k, v, mask))


def hunyuan_video(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
) -> Any:
    x, text = hidden_states, encoder_hidden_states
    if text is None:
        return NotImplemented
    shape, rotation, cut = (attn.heads, -1), _shared(image_rotary_emb, x), x.shape[1]
    if attn.add_q_proj is None:
        qkv = _projected(attn, torch.cat([x, text], dim=1))
        q, k, v = _stream(attn, qkv, shape, rotation and rotation.padded(0, text.shape[1]))
    else:
        video = _stream(attn, _projected(attn, x), shape, rotation)
        text = _stream(attn, _projected(attn, text, is_text=True), shape, None, "norm_added")
        q, k, v = _joined(video, text)
    o = attend(attn, q, k, v, attention_mask)
    return _both_out(attn, o[:, :cut], o[:, cut:])


def sd3(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """It ignores the mask, as the original does."""
    image = _stream_heads_first(attn, _projected(attn, hidden_states), None)
    if encoder_hidden_states is None:
        return _out(attn, attend(attn, *image))
    qkv = _projected(attn, encoder_hidden_states, is_text=True)
    text = _stream_heads_first(attn, qkv, None, "norm_added")
    o, cut = attend(attn, *_joined(image, text)), hidden_states.shape[1]
    return _both_out(attn, o[:, :cut], o[:, cut:])


def cogvideox(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
) -> Any:
    if attn.is_cross_attention:
        return NotImplemented
    x = torch.cat([encoder_hidden_states, hidden_states], dim=1)
    rotation, cut = _shared(image_rotary_emb, x), encoder_hidden_states.shape[1]
    q, k, v = _stream_heads_first(attn, _projected(attn, x), rotation and rotation.padded(cut, 0))
    o = _out(attn, attend(attn, q, k, v, _expanded(attn, attention_mask, x)))
    return o[:, cut:], o[:, :cut]


def wan(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    rotary_emb: Any = None,
) -> Any:
    x, picture, rotation = hidden_states, None, None
    context = x if encoder_hidden_states is None else encoder_hidden_states
    if attn.add_k_proj is not None:
        cut = context.shape[1] - _WAN_TEXT_TOKENS
        picture, context = context[:, :cut], context[:, cut:]
    if rotary_emb is not None:
        # Wan computes in the dtype of its tables, which `model.to(dtype)` converts.
        dtype = x.dtype if rotary_emb[0].dtype == x.dtype else torch.float32
        rotation = Rotation(*_from_pairs(rotary_emb, x, dtype))
    if not attn.fused_projections:
        q, k, v = attn.to_q(x), attn.to_k(context), attn.to_v(context)
    elif attn.is_cross_attention:
        q, (k, v) = attn.to_q(x), attn.to_kv(context).chunk(2, dim=-1)
    else:
        q, k, v = _projected(attn, x, is_fused=True)
    q, k = heads(attn, "norm_q", q, rotation), heads(attn, "norm_k", k, rotation)
    o = attend(attn, q, k, heads(attn, "", v, None), attention_mask)
    if picture is not None:
        if attn.fused_projections:
            k, v = attn.to_added_kv(picture).chunk(2, dim=-1)
        else:
            k, v = attn.add_k_proj(picture), attn.add_v_proj(picture)
        o = o + attend(attn, q, heads(attn, "norm_added_k", k, None), heads(attn, "", v, None))
    return _out(attn, o)


def _ltx_attend(attn: Any, x: Any, context: Any, v: Any, mask: Any, *rotations: Any) -> Any:
    q = heads(attn, "norm_q", attn.to_q(x), rotations[0])
    k = heads(attn, "norm_k", attn.to_k(context), rotations[-1])
    return attend(attn, q, k, heads(attn, "", v, None), _expanded(attn, mask, context))


def ltx(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
) -> Any:
    x, rotation = hidden_states, _per_head(attn, image_rotary_emb, hidden_states)
    context = x if encoder_hidden_states is None else encoder_hidden_states
    return _out(attn, _ltx_attend(attn, x, context, attn.to_v(context), attention_mask, rotation))


def ltx2_perturbed(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    query_rotary_emb: Any = None,
    key_rotary_emb: Any = None,
    perturbation_mask: Any = None,
    all_perturbed: Any = None,
) -> Any:
    """A perturbed sample takes its values in place of attention."""
    if all_perturbed is None and perturbation_mask is not None:
        all_perturbed = torch.all(perturbation_mask == 0)
    if all_perturbed or attn.rope_type not in ("interleaved", "split"):
        return NotImplemented
    x = hidden_states
    context = x if encoder_hidden_states is None else encoder_hidden_states
    rotations = [_per_head(attn, query_rotary_emb, x, attn.rope_type)]
    if query_rotary_emb is not None and key_rotary_emb is not None:
        rotations.append(_per_head(attn, key_rotary_emb, x, attn.rope_type))
    v = attn.to_v(context)
    o = _ltx_attend(attn, x, context, v, attention_mask, *rotations)
    if perturbation_mask is not None:
        o = torch.lerp(v, o, perturbation_mask)
    if attn.to_gate_logits is not None:
        gates = 2.0 * torch.sigmoid(attn.to_gate_logits(x))
        o = (o.unflatten(2, (attn.heads, -1)) * gates[..., None]).flatten(2)
    return _out(attn, o)


def ltx2(
    attn: Any,
    hidden_states: Any,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    query_rotary_emb: Any = None,
    key_rotary_emb: Any = None,
) -> Any:
    return ltx2_perturbed(
        attn, hidden_states, encoder_hidden_states, attention_mask, query_rotary_emb, key_rotary_emb
    )
