"""`patch(model, quantize=...)`, and quantised checkpoints through `from_pretrained`."""

import copy
import json
import pickle
import re
import weakref

import pytest
from families import ONLY_EAGER, assert_alike, generate

import tvm_kernels as tk

FLOAT8 = "float8_e4m3fn"
SIZES = {"hidden_size": 160, "intermediate_size": 96}


def built(build, family, **changed):
    return build(family, "eager" if family in ONLY_EAGER else "sdpa", **changed)


def round_in_place(model, format):
    """Gives a plain model the values that it would have when quantised."""
    for name, weight in model.named_parameters():
        is_layer = re.search(r"\.(layers|h)\.", name) and weight.ndim > 1
        if is_layer and not re.search(r"bias|router|gate\.weight", name):
            is_transposed = re.search("Llama4|GptOss", type(model).__name__) and weight.ndim == 3
            rows = weight.mT if is_transposed or ".h." in name else weight
            rows.copy_(tk.quantize_weight(rows, format).dequantize())


@pytest.mark.parametrize(
    ("family", "format", "count"),
    [
        *(("Llama", format, 14) for format in (FLOAT8, "int8", "int4", "mxfp4")),
        ("Phi3", "int4", 8),
        ("GPT2", "int8", 8),
        ("Qwen2Moe", "int4", 16),
        ("GptOss", "mxfp4", 10),
        ("DeepseekV3", FLOAT8, 17),
        ("Llama4", "int8", 16),
    ],
)
def test_it_computes_with_the_rounded_weights(torch, build, tmp_path, family, format, count):
    model = built(build, family)
    expected = copy.deepcopy(model)
    round_in_place(expected, format)
    expected = generate(torch, expected, "left")
    patch = tk.integrations.transformers.patch(model, quantize=format)
    assert patch.replaced["quantized"] == count and {*patch.skipped} <= {"Llama4Router"}
    assert_alike(torch, generate(torch, model, "left"), expected)

    model.save_pretrained(tmp_path)
    attention = model.config._attn_implementation
    loaded, report = type(model).from_pretrained(
        tmp_path, attn_implementation=attention, output_loading_info=True
    )
    assert not any(report.values())
    twins = [loaded.to(model.device), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    patch.undo()
    for twin in (model, *twins):
        assert_alike(torch, generate(torch, twin, "left"), expected)


def test_the_originals_are_freed_and_hooks_stay(torch, build):
    model, calls = built(build, "Qwen2Moe"), []
    layer = model.model.layers[0]
    parts = layer.self_attn.q_proj, layer.mlp.experts, layer.mlp.shared_expert.up_proj
    originals = [weakref.ref(next(part.parameters())) for part in parts]
    for part in parts:
        part.register_forward_hook(lambda part, *_: calls.append(part))
    tk.integrations.transformers.patch(model, quantize=torch.int8)
    assert not any(original() is not None for original in originals)
    generate(torch, model, "left", max_new_tokens=1)
    assert {*calls} == {*parts}
    assert torch.is_tensor(model.lm_head.weight) and torch.is_tensor(layer.mlp.gate.weight)


def test_a_layer_whose_weight_its_parent_reads_stays(torch, build):
    model = build("T5")
    patch = tk.integrations.transformers.patch(model, quantize="int8")
    assert "not quantised: a parent reads its weight" in str(patch)
    assert torch.is_tensor(model.decoder.block[0].layer[2].DenseReluDense.wo.weight)


def test_a_vision_tower_stays_exact(build):
    model = built(build, "Qwen2_5_VL")
    assert tk.integrations.transformers.patch(model, quantize="int8").replaced["quantized"] == 14
    assert not any(isinstance(module, tk.nn.Linear) for module in model.model.visual.modules())


def test_an_adapter_stays_exact(torch, module, build):
    peft, model = module("peft"), built(build, "Llama")
    round_in_place(model, "int8")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    before = generate(torch, model, "left")
    assert tk.integrations.transformers.patch(model, quantize="int8").replaced["quantized"] == 14
    assert_alike(torch, generate(torch, model, "left"), before)


def test_it_compiles(torch, build):
    model = built(build, "Qwen2Moe")
    tk.integrations.transformers.patch(model, quantize="int4")
    tokens = torch.arange(12, device=model.device).view(2, 6)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    ours, theirs = (m(tokens, use_cache=False).logits for m in (compiled, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


def test_what_cannot_be_quantised(torch, build):
    model = built(build, "Llama")
    with pytest.raises(ValueError, match="quantize is 'int3', expected one of float8_e4m3fn, int8"):
        tk.integrations.transformers.patch(model, quantize="int3")
    model.model.layers[0].mlp.up_proj.to("meta")
    patch = tk.integrations.transformers.patch(model, quantize="int8")
    assert patch.replaced["quantized"] == 13 and patch.skipped == {"Linear": 1}
    assert "not quantised: its weights are not plain tensors in memory" in str(patch)


# The writers below round [N, K] to a layout. Each gives its tensors, and the values that they hold.


def words(torch, nibbles, order=range(8)):
    """Eight to an int32, along the last axis."""
    eights = nibbles.long().unflatten(-1, (-1, 8))
    return sum(eights[..., column] << 4 * i for i, column in enumerate(order)).to(torch.int32)


def four_bits(torch, weight, is_scattered=False):
    outputs, inputs = weight.shape
    group = (torch.randperm(inputs) if is_scattered else torch.arange(inputs)) // 32
    scales = (torch.rand(outputs, inputs // 32) / 16 + 0.05).half()
    zeros = torch.randint(6, 10, scales.shape)
    codes = (weight / scales[:, group] + zeros[:, group]).round().clamp(0, 15)
    return codes, zeros, scales, group, (codes - zeros[:, group]) * scales[:, group].float()


def awq(torch, weight):
    codes, zeros, scales, _, values = four_bits(torch, weight)
    qweight, qzeros = (words(torch, x.T, (0, 2, 4, 6, 1, 3, 5, 7)) for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(torch, weight):
    codes, zeros, scales, group, values = four_bits(torch, weight, is_scattered=True)
    tensors = {"qweight": words(torch, codes).T, "qzeros": words(torch, zeros.T - 1)}
    return tensors | {"scales": scales.T, "g_idx": group.int()}, values


def w4a16(torch, weight):
    codes, zeros, scales, _, values = four_bits(torch, weight)
    tensors = {"weight_packed": words(torch, codes), "weight_shape": torch.tensor(weight.shape)}
    return tensors | {"weight_scale": scales, "weight_zero_point": words(torch, zeros.T).T}, values


def w8a8(torch, weight):
    scales = (weight.abs().amax(1, keepdim=True) / 120).bfloat16()
    codes = (weight / scales).round()
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales.float()


def fp8(torch, weight):
    outputs, inputs = weight.shape
    scales = torch.rand(-(-outputs // 128), -(-inputs // 128)) / 100 + 0.01
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs, :inputs]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "int", **weights}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


CONFIGS = {
    awq: {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    w4a16: compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    w8a8: compressed("int-quantized", num_bits=8, strategy="channel"),
    fp8: {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}


@pytest.fixture
def rewrite(module, tmp_path):
    """Saves a model twice, with some tensors replaced by what `convert(key, tensor)` gives: the
    tensors of a checkpoint, and their values. Returns the folders of both."""
    files = module("safetensors.torch")

    def rewrite(model, config, convert):
        folders = tmp_path / "quantised", tmp_path / "plain"
        for folder in folders:
            model.save_pretrained(folder)
        quantised, plain = {}, files.load_file(folders[1] / "model.safetensors")
        for key, tensor in plain.items():
            own, values = convert(key, tensor) or ({key: tensor}, tensor)
            quantised |= own
            plain[key] = values
        for folder, tensors in zip(folders, (quantised, plain), strict=True):
            tensors = {key: x.contiguous().clone() for key, x in tensors.items()}
            files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        path = folders[0] / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
        return folders

    return rewrite


def each_projection(torch, write):
    def convert(key, tensor):
        if not re.search(r"layers.*(_proj\w*|\.w\d)\.weight$", key):
            return None
        tensors, values = write(torch, tensor)
        if write is gptq and "attn" not in key:  # As AutoGPTQ saves for a layer without one.
            tensors["bias"] = torch.zeros(len(tensor))
        return {key.removesuffix("weight") + name: x for name, x in tensors.items()}, values

    return convert


def load(kind, folder, **options):
    config = tk.integrations.transformers.quantized_config(folder)
    return kind.from_pretrained(folder, config=config, **options)


def assert_loads(torch, module, model, folders, count):
    kind, (quantised, plain) = module("transformers").AutoModelForCausalLM, folders
    expected = generate(torch, kind.from_pretrained(plain).to(model.device), "left")
    loaded, report = load(kind, quantised, output_loading_info=True)
    assert not any(report.values())
    assert sum(isinstance(m, tk.nn.Linear) for m in loaded.modules()) == count
    assert not tk.integrations.transformers.patch(loaded.to(model.device)).skipped
    assert_alike(torch, generate(torch, loaded, "left"), expected)
    loaded.save_pretrained(quantised / "again")
    again = kind.from_pretrained(quantised / "again").to(model.device)
    assert_alike(torch, generate(torch, again, "left"), expected)


@pytest.mark.parametrize("write", CONFIGS)
@pytest.mark.parametrize("family", ["Qwen2", "Mixtral", "Qwen3Moe"])
def test_a_checkpoint(torch, module, build, rewrite, family, write):
    model = built(build, family, **SIZES, initializer_range=0.1)
    folders = rewrite(model, CONFIGS[write], each_projection(torch, write))
    assert_loads(torch, module, model, folders, 14)


@pytest.mark.parametrize("write", CONFIGS)
def test_a_checkpoint_goes_straight_to_its_device_in_16_bits(torch, module, build, rewrite, write):
    module("accelerate")
    model = built(build, "Qwen2", **SIZES, initializer_range=0.1)
    quantised, plain = rewrite(model, CONFIGS[write], each_projection(torch, write))
    loaded = load(type(model), quantised, device_map=model.device, dtype=torch.bfloat16)
    tk.integrations.transformers.patch(loaded)
    tokens = torch.randint(99, (8, 12), device=model.device)
    exact, eager = (
        type(model).from_pretrained(plain, device_map=model.device, dtype=dtype)(tokens).logits
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (loaded(tokens).logits - exact).norm() < 1.1 * (eager - exact).norm()


def test_the_checkpoint_of_gpt_oss(torch, module, build, rewrite):
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def convert(key, tensor):
        if not key.endswith("_proj"):
            return None
        experts, inputs, outputs = tensor.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        scales = torch.randint(121, 124, codes.shape[:3], dtype=torch.uint8)
        values = torch.cat([table, -table])[codes.long()] * 2.0 ** (scales[..., None] - 127.0)
        blocks = codes[..., ::2] | codes[..., 1::2] << 4
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values.flatten(2).mT

    model = built(build, "GptOss")
    assert_loads(torch, module, model, rewrite(model, {"quant_method": "mxfp4"}, convert), 6)


def test_no_plain_weight_is_made_and_scales_keep_their_bits(torch, module, build, rewrite):
    model = built(build, "Qwen3Moe", **SIZES)
    quantised, plain = rewrite(model, CONFIGS[fp8], each_projection(torch, fp8))
    shapes = {p.shape for name, p in model.named_parameters() if "_proj" in name}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            x = function(*args, **(kwargs or {}))
            is_wide = torch.is_tensor(x) and not x.is_meta and x.element_size() > 1
            assert not (is_wide and x.shape in shapes)
            return x

    with Watch():
        loaded = load(type(model), quantised, dtype=torch.bfloat16)
    ours, theirs = (
        m.model.layers[1].self_attn.o_proj.weight for m in (loaded, model.from_pretrained(plain))
    )
    assert torch.equal(ours.dequantize(), theirs) and loaded.dtype == torch.bfloat16


def test_a_part_of_a_checkpoint(torch, module, build, rewrite):
    """The base model alone, with fewer layers than the file has, and twice from one config."""
    model, kind = built(build, "Mixtral", **SIZES), module("transformers").AutoModel
    quantised, plain = rewrite(model, CONFIGS[fp8], each_projection(torch, fp8))
    config = tk.integrations.transformers.quantized_config(quantised, num_hidden_layers=1)
    tokens = torch.arange(1, 7)[None]
    expected = kind.from_pretrained(plain, num_hidden_layers=1)(tokens)[0]
    for _ in range(2):
        loaded = kind.from_pretrained(quantised, config=config)
        torch.testing.assert_close(loaded(tokens)[0], expected, rtol=0, atol=2e-4)


def test_a_device_map(torch, module, build, rewrite, tmp_path):
    module("accelerate")
    model = built(build, "Llama", **SIZES, initializer_range=0.1)
    quantised, plain = rewrite(model, CONFIGS[awq], each_projection(torch, awq))
    expected = generate(torch, model.from_pretrained(plain).to(model.device), "left")
    for places in (model.device, {"model": str(model.device), "lm_head": "disk"}):
        loaded = load(type(model), quantised, device_map=places, offload_folder=tmp_path / "disk")
        tk.integrations.transformers.patch(loaded)
        assert_alike(torch, generate(torch, loaded, "left"), expected)


def test_bad_checkpoints_are_refused(torch, build, rewrite):
    model = built(build, "Llama", **SIZES)
    kind, convert = type(model), each_projection(torch, awq)
    quantised, plain = rewrite(model, CONFIGS[awq] | {"group_size": 64}, convert)
    with pytest.raises(
        ValueError, match=r"layers\.0\.mlp\.down_proj: load_weight: scales has shape"
    ):
        load(kind, quantised)
    with pytest.raises(ValueError, match="plain has no quantization_config"):
        load(kind, plain)
    with pytest.raises(ValueError, match="quant_method is 'bitsandbytes', expected one of fp8"):
        load(kind, rewrite(model, {"quant_method": "bitsandbytes"}, convert)[0])

    def embedding(key, tensor):
        return ({f"{key}_packed": tensor}, tensor) if "embed" in key else None

    with pytest.raises(ValueError, match=r"embed_tokens\.weight_packed is quantised, but is of no"):
        load(kind, rewrite(model, CONFIGS[w4a16], embedding)[0])
    with pytest.raises(
        ValueError, match=r"down_proj: it has shape \[152, 96\], expected \[160, 96\]"
    ):
        load(
            kind,
            rewrite(model, CONFIGS[awq], lambda k, x: convert(k, x[:-8] if "down" in k else x))[0],
        )
