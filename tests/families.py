"""Small random models of transformers' families."""

SIZES = {"hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 2, "vocab_size": 99}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}

_WINDOW = {"sliding_window": 7}
_MIXED = {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LOCAL = {"num_local_experts": 6, "num_experts_per_tok": 2}
_SPARSE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPED = {
    **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
    **{"moe_intermediate_size": 32, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5},
}
# At Granite's default multiplier of 1, attention is so sharp that float32 itself errs by 2e-4.
_GRANITE = {"attention_multiplier": 0.2, "residual_multiplier": 0.5}
_LATENT = {
    **{"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32, "head_dim": 8},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
}

#: By the prefix of their classes, with what each is configured with beside the sizes above.
DENSE = {
    "Llama": {},
    "Mistral": _WINDOW,
    "Ministral": _MIXED,
    "Ministral3": {},
    "Qwen2": {},
    "Qwen3": {},
    "Gemma": {},
    "Gemma2": {**_WINDOW, "attn_logit_softcapping": 1.0},
    "Gemma3": _MIXED,
    "Phi3": {"partial_rotary_factor": 0.5},
    "Olmo2": {},
    "Olmo3": _MIXED,
    "Granite": _GRANITE,
    "SmolLM3": {"no_rope_layers": [1, 0]},
    "Cohere": {"use_qk_norm": True},
    "Cohere2": _MIXED,
    "Glm": {},
    "Glm4": {},
    "Exaone4": _MIXED,
    "SeedOss": {},
    "Starcoder2": {},
    "GPTNeoX": {},
    "GPT2": {},
}
SPARSE = {
    "Mixtral": _LOCAL,
    "Qwen2Moe": {**_SPARSE, "shared_expert_intermediate_size": 48},
    "Qwen3Moe": {**_SPARSE, "norm_topk_prob": True},
    "Olmoe": _SPARSE,
    "GraniteMoe": _LOCAL | _GRANITE,
    "GptOss": {**_LOCAL, **_WINDOW, "intermediate_size": 96},
    "Glm4Moe": _GROUPED,
    "DeepseekV3": _GROUPED | _LATENT,
    "Llama4": {
        **_LOCAL,
        "intermediate_size_mlp": 48,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 6,
    },
}
DECODERS = DENSE | SPARSE

#: Families that have no "sdpa", in some release.
ONLY_EAGER = ("Gemma2", "GptOss")


def _vision_language(transformers, common):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {**SIZES, **HEADS, **TOKENS, "rope_parameters": rope, "initializer_range": 0.3}
    vision = {
        **{"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2},
        **{"out_hidden_size": 64, "patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
        "initializer_range": 0.3,
    }
    marks = {"image_token_id": 98, "video_token_id": 97, "vision_start_token_id": 96}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision, **marks, **common
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def make(transformers, family, attention, **changed):
    common = {"attn_implementation": attention}
    if family == "T5":
        sizes = {"d_model": 64, "d_ff": 88, "d_kv": 16, "num_layers": 2, "vocab_size": 99}
        config = transformers.T5Config(
            **sizes, **TOKENS, **common, feed_forward_proj="gated-gelu", decoder_start_token_id=0
        )
        return transformers.T5ForConditionalGeneration(config)
    if family == "Qwen2_5_VL":
        return _vision_language(transformers, common)
    heads = {"num_attention_heads": 4} if family in ("GPT2", "GPTNeoX", "Bert") else HEADS
    settings = SIZES | heads | TOKENS | DECODERS.get(family, {}) | changed
    kind = getattr(
        transformers,
        family + {"GPT2": "LMHeadModel", "Bert": "ForMaskedLM"}.get(family, "ForCausalLM"),
    )
    return kind(kind.config_class(**{"initializer_range": 0.3} | settings, **common))


def generate(torch, model, padding, **options):
    prompt = (torch.arange(30, device=model.device).view(3, 10) * 7 + 1) % 95
    mask = torch.ones_like(prompt)
    mask[1, {"none": slice(0), "left": slice(4), "right": slice(6, None)}[padding]] = 0
    options = {
        "max_new_tokens": 8,
        "output_logits": True,
        "return_dict_in_generate": True,
    } | options
    return model.generate(prompt, attention_mask=mask, do_sample=False, **options)


def assert_alike(torch, ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=2e-4)
