"""The forward passes of diffusers' transformer blocks, with the glue between their layers fused.

Each has the parameters of the method that it replaces, and rounds as that does.
"""

from typing import Any

import torch

from ._glue import add, add_modulate, is_plain, linear_gelu, modulate
from ._guards import are_plain

_FLOAT16_MAX = 65504


def _from_table(table: Any, temb: Any) -> Any:
    return (table + temb.unflatten(2, table.shape)).unbind(2)


def ltx(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    encoder_attention_mask: Any = None,
) -> Any:
    x, table = hidden_states, block.scale_shift_table
    if not is_plain(x, temb, table, block.norm1.weight, block.norm2.weight):
        return NotImplemented
    shift, scale, gate, *late = _from_table(table, temb)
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
    if not is_plain(x) or block.scale_shift_table.device != x.device:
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


def _per_token(values: Any) -> Any:
    return values[:, None] if values.ndim == 2 else values


def _second_half(x: Any, update: Any, modulation: Any, norm: Any, feed_forward: Any) -> Any:
    """What follows attention, for one stream of tokens."""
    gate, shift, scale, late_gate = (_per_token(values) for values in modulation)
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
    if not is_plain(image, text, temb):
        return NotImplemented
    image_in, *image_modulation = block.norm1(image, emb=temb)
    text_in, *text_modulation = block.norm1_context(text, emb=temb)
    image_update, text_update, *adapters = block.attn(
        hidden_states=image_in,
        encoder_hidden_states=text_in,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = _second_half(image, image_update, image_modulation, block.norm2, block.ff)
    text = _second_half(text, text_update, text_modulation, block.norm2_context, block.ff_context)
    return _within_float16(text), image + adapters[0] if adapters else image


def _hidden(block: Any, x: Any) -> Any:
    """The first half of the feed-forward that runs beside attention."""
    if are_plain(block, {"act_mlp": torch.nn.GELU}):
        hidden = linear_gelu(block, "proj_mlp", block.act_mlp.approximate, x)
        if hidden is not NotImplemented:
            return hidden
    return block.act_mlp(block.proj_mlp(x))


def flux_single(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    if not is_plain(hidden_states, encoder_hidden_states, temb):
        return NotImplemented
    x, cut = (
        torch.cat([encoder_hidden_states, hidden_states], dim=1),
        encoder_hidden_states.shape[1],
    )
    h, gate = block.norm(x, emb=temb)
    hidden = _hidden(block, h)
    attended = block.attn(
        hidden_states=h, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {})
    )
    update = block.proj_out(torch.cat([attended, hidden], dim=2))
    x = _within_float16(add(x, update, gate[:, None]))
    return x[:, :cut], x[:, cut:]


def _first_half(x: Any, modulation: Any, norm: Any) -> tuple[Any, list[Any]]:
    """The input of attention, and the modulation of the second half."""
    shift, scale, *rest = _per_token(modulation).chunk(6, dim=-1)
    return modulate(x, scale, shift, norm), rest


def flux2(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb_mod_img: Any,
    temb_mod_txt: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    image, text = hidden_states, encoder_hidden_states
    if not is_plain(image, text, temb_mod_img, temb_mod_txt):
        return NotImplemented
    image_in, image_modulation = _first_half(image, temb_mod_img, block.norm1)
    text_in, text_modulation = _first_half(text, temb_mod_txt, block.norm1_context)
    image_update, text_update = block.attn(
        hidden_states=image_in,
        encoder_hidden_states=text_in,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = _second_half(image, image_update, image_modulation, block.norm2, block.ff)
    text = _second_half(text, text_update, text_modulation, block.norm2_context, block.ff_context)
    return _within_float16(text), image


def flux2_single(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb_mod: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
    split_hidden_states: bool = False,
    text_seq_len: Any = None,
) -> Any:
    x, text, cut = hidden_states, encoder_hidden_states, text_seq_len
    if not is_plain(x, text, temb_mod):
        return NotImplemented
    if text is not None:
        x, cut = torch.cat([text, x], dim=1), text.shape[1]
    shift, scale, gate = _per_token(temb_mod).chunk(3, dim=-1)
    update = block.attn(
        hidden_states=modulate(x, scale, shift, block.norm),
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    x = _within_float16(add(x, update, gate))
    return (x[:, :cut], x[:, cut:]) if split_hidden_states else x


def _either(is_first: Any, first: Any, second: Any) -> Any:
    """One of two modulations for each token."""
    return torch.where(is_first[..., None], first[:, None], second[:, None])


def qwen_image(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    encoder_hidden_states_mask: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
    modulate_index: Any = None,
) -> Any:
    image, text = hidden_states, encoder_hidden_states
    if not is_plain(image, text, temb):
        return NotImplemented
    modulation = block.img_mod(temb)
    if modulate_index is not None:
        modulation = _either(modulate_index == 0, *modulation.chunk(2))
    image_in, image_modulation = _first_half(image, modulation, block.img_norm1)
    modulation = block.txt_mod(temb.chunk(2)[0] if block.zero_cond_t else temb)
    text_in, text_modulation = _first_half(text, modulation, block.txt_norm1)
    image_update, text_update = block.attn(
        hidden_states=image_in,
        encoder_hidden_states=text_in,
        encoder_hidden_states_mask=encoder_hidden_states_mask,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = _second_half(image, image_update, image_modulation, block.img_norm2, block.img_mlp)
    text = _second_half(text, text_update, text_modulation, block.txt_norm2, block.txt_mlp)
    return _within_float16(text), _within_float16(image)


def sd3(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    joint_attention_kwargs: Any = None,
) -> Any:
    image, text, options = hidden_states, encoder_hidden_states, joint_attention_kwargs or {}
    if block._chunk_size is not None or not is_plain(image, text, temb):
        return NotImplemented
    image_in, *image_modulation = block.norm1(image, emb=temb)
    if block.context_pre_only:
        text_in = block.norm1_context(text, temb)
    else:
        text_in, *text_modulation = block.norm1_context(text, emb=temb)
    image_update, text_update = block.attn(
        hidden_states=image_in, encoder_hidden_states=text_in, **options
    )
    if block.use_dual_attention:
        gate, *late, second_in, second_gate = image_modulation
        image = add(image, image_update, gate[:, None])
        image_update = block.attn2(hidden_states=second_in, **options)
        image_modulation = [second_gate, *late]
    image = _second_half(image, image_update, image_modulation, block.norm2, block.ff)
    if block.context_pre_only:
        return None, image
    text = _second_half(text, text_update, text_modulation, block.norm2_context, block.ff_context)
    return text, image


def hunyuan_video(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    attention_mask: Any = None,
    freqs_cis: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    video, text = hidden_states, encoder_hidden_states
    if not is_plain(video, text, temb):
        return NotImplemented
    video_in, *video_modulation = block.norm1(video, emb=temb)
    text_in, *text_modulation = block.norm1_context(text, emb=temb)
    video_update, text_update = block.attn(
        hidden_states=video_in,
        encoder_hidden_states=text_in,
        attention_mask=attention_mask,
        image_rotary_emb=freqs_cis,
    )
    video = _second_half(video, video_update, video_modulation, block.norm2, block.ff)
    text = _second_half(text, text_update, text_modulation, block.norm2_context, block.ff_context)
    return video, text


def hunyuan_video_single(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    attention_mask: Any = None,
    image_rotary_emb: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not is_plain(hidden_states, encoder_hidden_states, temb):
        return NotImplemented
    x, cut = torch.cat([hidden_states, encoder_hidden_states], dim=1), hidden_states.shape[1]
    h, gate = block.norm(x, emb=temb)
    hidden = _hidden(block, h)
    attended = block.attn(
        hidden_states=h[:, :cut],
        encoder_hidden_states=h[:, cut:],
        attention_mask=attention_mask,
        image_rotary_emb=image_rotary_emb,
    )
    update = block.proj_out(torch.cat([torch.cat(attended, dim=1), hidden], dim=2))
    x = add(x, update, gate[:, None])
    return x[:, :cut], x[:, cut:]


def cogvideox(
    block: Any,
    hidden_states: Any,
    encoder_hidden_states: Any,
    temb: Any,
    image_rotary_emb: Any = None,
    attention_kwargs: Any = None,
) -> Any:
    video, text = hidden_states, encoder_hidden_states
    if not is_plain(video, text, temb):
        return NotImplemented
    video_in, text_in, video_gate, text_gate = block.norm1(video, text, temb)
    video_update, text_update = block.attn1(
        hidden_states=video_in,
        encoder_hidden_states=text_in,
        image_rotary_emb=image_rotary_emb,
        **(attention_kwargs or {}),
    )
    video, text = add(video, video_update, video_gate), add(text, text_update, text_gate)
    video_in, text_in, video_gate, text_gate = block.norm2(video, text, temb)
    update, cut = block.ff(torch.cat([text_in, video_in], dim=1)), text.shape[1]
    return add(video, update[:, cut:], video_gate), add(text, update[:, :cut], text_gate)


def z_image(
    block: Any,
    x: Any,
    attn_mask: Any,
    freqs_cis: Any,
    adaln_input: Any = None,
    noise_mask: Any = None,
    adaln_noisy: Any = None,
    adaln_clean: Any = None,
) -> Any:
    weights = block.attention_norm1.weight, block.ffn_norm1.weight
    if not is_plain(x, adaln_input, adaln_noisy, adaln_clean, *weights):
        return NotImplemented
    scale = gate = late_scale = late_gate = None
    if block.modulation:
        project = block.adaLN_modulation
        if noise_mask is None:
            modulation = project(adaln_input)[:, None]
        else:
            modulation = _either(noise_mask == 1, project(adaln_noisy), project(adaln_clean))
        scale, gate, late_scale, late_gate = modulation.chunk(4, dim=2)
        gate, late_gate = gate.tanh(), late_gate.tanh()
    h = modulate(x, scale, None, block.attention_norm1)
    update = block.attention(h, attention_mask=attn_mask, freqs_cis=freqs_cis)
    h, x = add_modulate(x, block.attention_norm2(update), gate, late_scale, None, block.ffn_norm1)
    return add(x, block.ffn_norm2(block.feed_forward(h)), late_gate)


#: The norms of an LTX-2 block.
LTX2_NORMS = (
    *(f"{stream}norm{i}" for stream in ("", "audio_") for i in (1, 2, 3)),
    *("audio_to_video_norm", "video_to_audio_norm"),
)


def _ltx2_stream(
    block: Any, prefix: str, x: Any, temb: Any, options: Any, text: Any, text_temb: Any, mask: Any
) -> tuple[Any, Any]:
    """Self-attention and attention to the text. Also gives the feed-forward's modulation."""

    def part(name: str) -> Any:
        return getattr(block, prefix + name)

    shift, scale, gate, *rest = _from_table(part("scale_shift_table"), temb)
    h = modulate(x, scale, shift, part("norm1"))
    update = part("attn1")(hidden_states=h, encoder_hidden_states=None, **options)
    shift, scale, text_gate = rest[3:] or (None, None, None)
    h, x = add_modulate(x, update, gate, scale, shift, part("norm2"))
    if block.cross_attn_adaln:
        table = part("prompt_scale_shift_table")
        shift, scale = table.unbind() if text_temb is None else _from_table(table, text_temb)
        text = text * (1 + scale) + shift
    update = part("attn2")(
        h, encoder_hidden_states=text, query_rotary_emb=None, attention_mask=mask
    )
    return add(x, update, text_gate), rest[:3]


def ltx2(
    block: Any,
    hidden_states: Any,
    audio_hidden_states: Any,
    encoder_hidden_states: Any,
    audio_encoder_hidden_states: Any,
    temb: Any,
    temb_audio: Any,
    temb_ca_scale_shift: Any,
    temb_ca_audio_scale_shift: Any,
    temb_ca_gate: Any,
    temb_ca_audio_gate: Any,
    temb_prompt: Any = None,
    temb_prompt_audio: Any = None,
    video_rotary_emb: Any = None,
    audio_rotary_emb: Any = None,
    ca_video_rotary_emb: Any = None,
    ca_audio_rotary_emb: Any = None,
    encoder_attention_mask: Any = None,
    audio_encoder_attention_mask: Any = None,
    self_attention_mask: Any = None,
    audio_self_attention_mask: Any = None,
    a2v_cross_attention_mask: Any = None,
    v2a_cross_attention_mask: Any = None,
    use_a2v_cross_attention: bool = True,
    use_v2a_cross_attention: bool = True,
    perturbation_mask: Any = None,
    all_perturbed: Any = None,
) -> Any:
    video, audio = hidden_states, audio_hidden_states
    weights = [*block._parameters.values(), *(getattr(block, n).weight for n in LTX2_NORMS)]
    if not is_plain(video, audio, temb, temb_audio, temb_ca_gate, temb_ca_audio_gate, *weights):
        return NotImplemented
    perturbed = {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed}
    perturbed = perturbed if block.perturbed_attn else {}

    own = {"query_rotary_emb": video_rotary_emb, "attention_mask": self_attention_mask}
    text = encoder_hidden_states, temb_prompt, encoder_attention_mask
    video, video_late = _ltx2_stream(block, "", video, temb, own | perturbed, *text)
    own = {"query_rotary_emb": audio_rotary_emb, "attention_mask": audio_self_attention_mask}
    text = audio_encoder_hidden_states, temb_prompt_audio, audio_encoder_attention_mask
    audio, audio_late = _ltx2_stream(block, "audio_", audio, temb_audio, own | perturbed, *text)

    # A table has a scale and a shift for each direction of attention, and then a gate.
    video_table = block.video_a2v_cross_attn_scale_shift_table
    audio_table = block.audio_a2v_cross_attn_scale_shift_table
    of_video = _from_table(video_table[:4], temb_ca_scale_shift)
    of_audio = _from_table(audio_table[:4], temb_ca_audio_scale_shift)

    def modulated(i: int) -> tuple[Any, Any]:
        return (
            modulate(video, of_video[i], of_video[i + 1], block.audio_to_video_norm),
            modulate(audio, of_audio[i], of_audio[i + 1], block.video_to_audio_norm),
        )

    def finish(x: Any, update: Any, gate: Any, late: Any, norm: Any, feed_forward: Any) -> Any:
        if update is not None:
            return _second_half(x, update, [gate, *late], norm, feed_forward)
        shift, scale, gate = late
        return add(x, feed_forward(modulate(x, scale, shift, norm)), gate)

    heard = seen = None
    if use_a2v_cross_attention:
        video_in, audio_in = modulated(0)
        heard = block.audio_to_video_attn(
            video_in,
            encoder_hidden_states=audio_in,
            query_rotary_emb=ca_video_rotary_emb,
            key_rotary_emb=ca_audio_rotary_emb,
            attention_mask=a2v_cross_attention_mask,
        )
    if use_v2a_cross_attention:
        video_in, audio_in = modulated(2)
        seen = block.video_to_audio_attn(
            audio_in,
            encoder_hidden_states=video_in,
            query_rotary_emb=ca_audio_rotary_emb,
            key_rotary_emb=ca_video_rotary_emb,
            attention_mask=v2a_cross_attention_mask,
        )
    video_gate, audio_gate = video_table[4] + temb_ca_gate, audio_table[4] + temb_ca_audio_gate
    return (
        finish(video, heard, video_gate, video_late, block.norm3, block.ff),
        finish(audio, seen, audio_gate, audio_late, block.audio_norm3, block.audio_ff),
    )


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
    if module.emb is not None or not is_plain(x, emb):
        return NotImplemented
    shift, scale, *rest = module.linear(module.silu(emb)).chunk(6, dim=1)
    return _modulated(module, x, scale, shift), *rest


def ada_zero_single(module: Any, x: Any, emb: Any = None) -> Any:
    if not is_plain(x, emb):
        return NotImplemented
    shift, scale, gate = module.linear(module.silu(emb)).chunk(3, dim=1)
    return _modulated(module, x, scale, shift), gate


def ada_continuous(module: Any, x: Any, conditioning_embedding: Any) -> Any:
    if not is_plain(x, conditioning_embedding, module.norm.weight):
        return NotImplemented
    return _modulated(
        module, x, *module.linear(module.silu(conditioning_embedding)).chunk(2, dim=1)
    )


def ada_zero_dual(module: Any, hidden_states: Any, emb: Any = None) -> Any:
    x = hidden_states
    if not is_plain(x, emb):
        return NotImplemented
    shift, scale, *rest, shift2, scale2, gate2 = module.linear(module.silu(emb)).chunk(9, dim=1)
    return _modulated(module, x, scale, shift), *rest, _modulated(module, x, scale2, shift2), gate2


def ada_zero_joint(module: Any, hidden_states: Any, encoder_hidden_states: Any, temb: Any) -> Any:
    if not is_plain(hidden_states, encoder_hidden_states, temb, module.norm.weight):
        return NotImplemented
    modulation = module.linear(module.silu(temb)).chunk(6, dim=1)
    shift, scale, gate, text_shift, text_scale, text_gate = modulation
    video = _modulated(module, hidden_states, scale, shift)
    text = _modulated(module, encoder_hidden_states, text_scale, text_shift)
    return video, text, gate[:, None], text_gate[:, None]
