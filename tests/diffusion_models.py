"""Small random diffusers models. Each maker gives a model, its inputs, and what a patch replaces.

A family has its plainest form, and variants that take the other branches of its code.
"""

BLOCKS = {"num_attention_heads": 2, "attention_head_dim": 64}
WIDTH, AXES = 128, (16, 24, 24)
TEXT_MASK = [[1] * 5, [1, 1, 1, 0, 0]]


def _inputs(torch, *shape, timestep=(10, 900)):
    return {
        "hidden_states": torch.randn(2, *shape),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "timestep": torch.tensor(timestep),
    }


def _counts(attention, qk_norm, block, timestep=1, **others):
    counts = {"attention": attention, "qk_norm": qk_norm, "block": block, "timestep": timestep}
    return {kind: count for kind, count in (counts | others).items() if count}


def ltx(diffusers, torch):
    model = diffusers.LTXVideoTransformer3DModel(
        8, 8, **BLOCKS, num_layers=2, cross_attention_dim=WIDTH, caption_channels=16
    )
    inputs = _inputs(torch, 24, 8) | {"num_frames": 2, "height": 3, "width": 4}
    return (
        model,
        inputs | {"encoder_attention_mask": torch.tensor(TEXT_MASK)},
        _counts(4, 8, 2, gelu=2),
    )


def ltx2(diffusers, torch, **config):
    video = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": WIDTH, **BLOCKS}
    audio = {f"audio_{name}": size for name, size in video.items()}
    model = diffusers.LTX2VideoTransformer3DModel(
        **video, **audio, num_layers=1, caption_channels=16, **config
    )
    inputs = _inputs(torch, 24, 8) | {
        "audio_hidden_states": torch.randn(2, 7, 8),
        "audio_encoder_hidden_states": torch.randn(2, 5, 16),
        "encoder_attention_mask": torch.tensor(TEXT_MASK),
        "audio_encoder_attention_mask": torch.tensor(TEXT_MASK[::-1]),
        **{"num_frames": 2, "height": 3, "width": 4, "audio_num_frames": 7},
    }
    return model, inputs, _counts(6, 12, 1, timestep=6, gelu=2)


def ltx2_gated_and_perturbed(diffusers, torch):
    flags = "gated_attn audio_gated_attn cross_attn_mod audio_cross_attn_mod perturbed_attn"
    config = dict.fromkeys([*flags.split(), "norm_elementwise_affine"], True)
    model, inputs, replaced = ltx2(diffusers, torch, rope_type="split", **config)
    inputs |= {
        "sigma": torch.tensor([30, 700]),
        "spatio_temporal_guidance_blocks": [0],
        "perturbation_mask": torch.tensor([1.0, 0.0]),
        "video_self_attention_mask": torch.ones(2, 24, 24).tril(3),
    }
    return model, inputs, replaced | {"timestep": 8}


def ltx2_with_isolated_modalities(diffusers, torch):
    config = {"cross_attn_mod": True, "use_prompt_adaln_single": False}
    model, inputs, replaced = ltx2(diffusers, torch, **config)
    return model, inputs | {"isolate_modalities": True}, replaced


def wan(diffusers, torch, timestep=(10, 900), **config):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 32, "ffn_dim": 48}
    model = diffusers.WanTransformer3DModel(**BLOCKS, **sizes, num_layers=2, **config)
    return model, _inputs(torch, 4, 2, 4, 6, timestep=timestep), _counts(4, 8, 2, gelu=2)


def wan_with_a_timestep_per_token(diffusers, torch):
    return wan(diffusers, torch, [range(12), range(500, 512)])


def wan_from_a_picture(diffusers, torch):
    model, inputs, replaced = wan(diffusers, torch, image_dim=8, added_kv_proj_dim=WIDTH)
    inputs["encoder_hidden_states"] = torch.randn(2, 512, 16)
    inputs["encoder_hidden_states_image"] = torch.randn(2, 3, 8)
    return model, inputs, replaced | {"qk_norm": 10, "gelu": 3}


def _flux_inputs(torch, axes):
    ids = {"img_ids": torch.randint(0, 9, (24, axes)), "txt_ids": torch.randint(0, 9, (5, axes))}
    return _inputs(torch, 24, 8, timestep=(0.125, 0.875)) | ids


def flux(diffusers, torch):
    sizes = {"in_channels": 8, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(
        **BLOCKS, **sizes, num_layers=2, num_single_layers=2, axes_dims_rope=AXES
    )
    inputs = _flux_inputs(torch, 3) | {"pooled_projections": torch.randn(2, 8)}
    return model, inputs, _counts(4, 12, 4, modulation=7, gelu=4)


def flux2(diffusers, torch):
    sizes = {"in_channels": 8, "joint_attention_dim": 16, "axes_dims_rope": (16,) * 4}
    model = diffusers.Flux2Transformer2DModel(
        **BLOCKS, **sizes, num_layers=1, num_single_layers=1, guidance_embeds=False
    )
    return model, _flux_inputs(torch, 4), _counts(2, 6, 2, modulation=1, activation=3)


def qwen_image(diffusers, torch, **config):
    sizes = {"in_channels": 8, "out_channels": 2, "joint_attention_dim": 16}
    model = diffusers.QwenImageTransformer2DModel(
        **BLOCKS, **sizes, num_layers=2, axes_dims_rope=AXES, **config
    )
    inputs = _inputs(torch, 24, 8, timestep=(0.125, 0.875)) | {
        "encoder_hidden_states_mask": torch.tensor(TEXT_MASK),
        "img_shapes": [[(1, 4, 4), (1, 2, 4)]] * 2,
    }
    return model, inputs, _counts(2, 8, 2, modulation=1, norm=1, gelu=4)


def qwen_image_with_a_clean_reference(diffusers, torch):
    return qwen_image(diffusers, torch, zero_cond_t=True)


def sd3(diffusers, torch, **config):
    sizes = {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 16, "sample_size": 8}
    sizes |= {"caption_projection_dim": WIDTH, "pooled_projection_dim": 8}
    model = diffusers.SD3Transformer2DModel(**BLOCKS, **sizes, num_layers=2, **config)
    inputs = _inputs(torch, 4, 8, 6) | {"pooled_projections": torch.randn(2, 8)}
    return model, inputs, _counts(2, 0, 2, modulation=5, gelu=3)


def sd3_with_dual_attention(diffusers, torch):
    model, inputs, _ = sd3(diffusers, torch, qk_norm="rms_norm", dual_attention_layers=(0,))
    return model, inputs, _counts(3, 10, 2, modulation=5, gelu=3)


def hunyuan_video(diffusers, torch):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 16, "pooled_projection_dim": 8}
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    model = diffusers.HunyuanVideoTransformer3DModel(
        **BLOCKS, **sizes, **layers, rope_axes_dim=AXES, guidance_embeds=False
    )
    inputs = _inputs(torch, 4, 2, 4, 6) | {
        "encoder_attention_mask": torch.tensor(TEXT_MASK),
        "pooled_projections": torch.randn(2, 8),
    }
    return model, inputs, _counts(2, 6, 2, timestep=2, modulation=4, gelu=2)


def cogvideox(diffusers, torch, is_rotary=True):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 16, "time_embed_dim": 8}
    sizes |= {"sample_frames": 5, "sample_height": 4, "sample_width": 6, "max_text_seq_length": 5}
    model = diffusers.CogVideoXTransformer3DModel(
        **BLOCKS, **sizes, num_layers=2, use_rotary_positional_embeddings=is_rotary
    )
    inputs = _inputs(torch, 2, 4, 4, 6)
    if is_rotary:
        angles = 7 * torch.rand(12, 32).repeat_interleave(2, dim=1)
        inputs["image_rotary_emb"] = angles.cos(), angles.sin()
    return model, inputs, _counts(2, 4, 2, modulation=4, gelu=2)


def cogvideox_without_rope(diffusers, torch):
    return cogvideox(diffusers, torch, is_rotary=False)


def z_image(diffusers, torch):
    sizes = {"in_channels": 4, "dim": WIDTH, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16}
    model = diffusers.ZImageTransformer2DModel(
        **sizes, n_layers=1, n_refiner_layers=1, axes_dims=AXES, axes_lens=(256, 16, 16)
    )
    for token in (model.x_pad_token, model.cap_pad_token):
        token.normal_()
    # Lengths are padded to multiples of 32, so the second caption makes a mask necessary.
    inputs = {
        "x": [torch.randn(4, 1, 8, 6), torch.randn(4, 1, 8, 6)],
        "t": torch.tensor([0.125, 0.875]),
        "cap_feats": [torch.randn(5, 16), torch.randn(35, 16)],
    }
    return model, inputs, _counts(3, 6, 3, timestep=0, norm=7, activation=3)


def z_image_with_a_clean_reference(diffusers, torch):
    model, inputs, replaced = z_image(diffusers, torch)
    inputs |= {name: [[x / 2, x] for x in inputs[name]] for name in ("x", "cap_feats")}
    return model, inputs | {"image_noise_mask": [[0, 1]] * 2, "siglip_feats": [None] * 2}, replaced


FAMILIES = (cogvideox, flux, flux2, hunyuan_video, ltx, ltx2, qwen_image, sd3, wan, z_image)
VARIANTS = (
    cogvideox_without_rope,
    ltx2_gated_and_perturbed,
    ltx2_with_isolated_modalities,
    qwen_image_with_a_clean_reference,
    sd3_with_dual_attention,
    wan_from_a_picture,
    wan_with_a_timestep_per_token,
    z_image_with_a_clean_reference,
)
MAKERS = {maker.__name__: maker for maker in FAMILIES + VARIANTS}
