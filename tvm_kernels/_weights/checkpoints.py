"""What a layer's tensors mean under each writer's `quantization_config`."""

import dataclasses
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from .._arguments import Array
from .._declare.annotations import FLOATS
from .._dtypes import dtype_name
from .._ops.weight import BLOCK, ceil_div
from . import arrays

FLOAT8 = "float8_e4m3fn"
_EXPONENTS = ("uint8", "float8_e8m0fnu")
_INDICES = ("int32", "int64")


@dataclasses.dataclass
class Layer:
    """Checked arrays, as `pack_weight` reads them. Any leading axis is that of experts."""

    format: str
    packing: str
    outputs: int
    inputs: int
    #: In the file, so it may be any number. All inputs are -1.
    group_size: int
    codes: Array
    scales: Array
    zeros: Array = None
    #: The group of each input, in NumPy, where the groups are scattered.
    group_of: Any = None


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"load_weight: {what} is not supported")


def _text(value: Any) -> str:
    """Writers spell their names in either case, and some hold them in enums."""
    return str(getattr(value, "value", value)).lower()


def _setting(config: Mapping[str, Any], *names: str, default: Any = None) -> Any:
    return next((config[name] for name in names if config.get(name) is not None), default)


def _bits(config: Mapping[str, Any], *names: str, default: int) -> int:
    bits = _setting(config, *names, default=default)
    if not isinstance(bits, numbers.Integral):
        raise ValueError(f"load_weight: {names[0]} is {bits!r}, expected an integer")
    return int(bits)


def _some_keys(given: Mapping[str, Any]) -> str:
    """A whole model's tensors, or all of config.json, would fill the screen."""
    shown = [*map(str, itertools.islice(given, 8))]
    rest = f" and {len(given) - len(shown)} more" if len(given) > len(shown) else ""
    return (", ".join(shown) or "nothing") + rest


def _group_size(value: Any) -> int:
    if not isinstance(value, numbers.Integral) or (value < 1 and value != -1):
        raise ValueError(f"load_weight: group_size is {value!r}, expected -1 or a positive integer")
    return int(value)


def _group_count(inputs: int, group_size: int) -> int:
    return 1 if group_size == -1 else ceil_div(inputs, group_size)


@dataclasses.dataclass
class Tensors:
    """One layer's. A message names the tensor, and the settings that it disagrees with."""

    given: Mapping[str, Array]
    place: str
    settings: str = ""
    experts: tuple[int, ...] = ()

    def __contains__(self, name: str) -> bool:
        return self.given.get(name) is not None

    def disagree(self, name: str, found: str) -> ValueError:
        return ValueError(f"load_weight: {name}{self.place} {found} for {self.settings}")

    def get(self, name: str, dtypes: tuple[str, ...], *shape: int) -> Array:
        """`shape` follows the axis of experts."""
        if name not in self:
            raise self.disagree(name, f"is missing among {_some_keys(self.given)}, and is needed")
        array = self.given[name]
        arrays.check_array("load_weight", name + self.place, array)
        if arrays.is_sharded(array):
            raise TypeError(f"load_weight: {name} is a DTensor. Load it whole, and distribute that")
        if (dtype := dtype_name(array.dtype)) not in dtypes:
            found = f"has dtype {dtype}, expected {' or '.join(dtypes)}"
            raise TypeError(*self.disagree(name, found).args)
        if shape and tuple(array.shape) != (*self.experts, *shape):
            expected = [*self.experts, *shape]
            raise self.disagree(name, f"has shape {list(array.shape)}, expected {expected}")
        return arrays.detached(array)

    def codes(self, name: str, dtypes: tuple[str, ...], rank: int = 2) -> Array:
        """The tensor that tells whether there is an axis of experts."""
        array = self.get(name, dtypes)
        if len(array.shape) not in (rank, rank + 1):
            raise self.disagree(name, f"has shape {list(array.shape)}, expected {rank} axes")
        self.experts = tuple(array.shape[:-rank])
        return array

    def has_one(self, name: str) -> bool:
        """Whether it has one element for each expert."""
        shape = tuple(getattr(self.given.get(name), "shape", (0,)))
        return shape[: len(self.experts)] == self.experts and {*shape[len(self.experts) :]} <= {1}

    def one_scale(self, name: str, dtypes: tuple[str, ...]) -> Array:
        scale = self.get(name, dtypes)
        if not self.has_one(name):
            raise self.disagree(name, f"has shape {list(scale.shape)}, expected one element")
        return scale.reshape(*self.experts, 1, 1)

    def group_of(self, name: str, inputs: int, group_size: int, may_scatter: bool) -> Any:
        """None where the groups are in order."""
        import numpy

        groups = arrays.to_host(self.get(name, _INDICES, inputs))
        count = _group_count(inputs, group_size)
        if (outside := groups[(groups < 0) | (groups >= count)]).size:
            raise self.disagree(name, f"holds {outside[0]}, expected 0 to {count - 1}")
        if count == 1 or (groups == numpy.arange(inputs) // group_size).all():
            return None
        if not may_scatter:
            raise self.disagree(name, "scatters the groups, which it may not")
        return groups


def _check_blocks(name: str, sizes: Any) -> None:
    if not isinstance(sizes, (list, tuple)) or [*sizes] != [BLOCK, BLOCK]:
        _refuse(f"a {name} of {sizes!r}, unlike [{BLOCK}, {BLOCK}],")


def _fp8(t: Tensors, config: Mapping[str, Any]) -> Layer:
    if (fmt := _text(_setting(config, "fmt", default="e4m3"))) != "e4m3":
        _refuse(f'fp8 with fmt "{fmt}"')
    if (blocks := config.get("weight_block_size", [BLOCK, BLOCK])) is not None:
        _check_blocks("weight_block_size", blocks)
    t.settings = f"fp8 with weight_block_size {blocks}"
    codes = t.codes("weight", (FLOAT8, "uint8"))
    outputs, inputs = codes.shape[-2:]
    name = "weight_scale" if "weight_scale_inv" not in t and "weight_scale" in t else None
    name = name or "weight_scale_inv"
    is_power = _text(config.get("scale_fmt")) == "ue8m0"
    dtypes = (*FLOATS, *_EXPONENTS[0 if is_power else 1 :])
    if t.has_one(name):
        return Layer(FLOAT8, "plain", outputs, inputs, -1, codes, t.one_scale(name, dtypes))
    shape = (ceil_div(outputs, BLOCK), ceil_div(inputs, BLOCK)) if blocks else (outputs, 1)
    scales = t.get(name, dtypes, *shape)
    return Layer(FLOAT8, "plain", outputs, inputs, BLOCK if blocks else -1, codes, scales)


def _mxfp4(t: Tensors, config: Mapping[str, Any]) -> Layer:
    t.settings = "mxfp4"
    outputs, groups, _ = t.codes("blocks", ("uint8",), rank=3).shape[-3:]
    codes = t.get("blocks", ("uint8",), outputs, groups, 16).reshape(
        *t.experts, outputs, 16 * groups
    )
    scales = t.get("scales", _EXPONENTS, outputs, groups)
    return Layer("mxfp4", "plain", outputs, 32 * groups, 32, codes, scales)


def _awq(t: Tensors, config: Mapping[str, Any]) -> Layer:
    if (version := _text(_setting(config, "version", "format", default="gemm"))) != "gemm":
        _refuse(f'AWQ\'s version "{version.upper()}" ("{version}"), unlike "GEMM",')
    if _text(config.get("backend")) == "llm-awq":
        _refuse('AWQ with the backend "llm-awq"')
    if (bits := _bits(config, "bits", "w_bit", default=4)) != 4:
        _refuse(f"{bits}-bit AWQ")
    size = _group_size(_setting(config, "group_size", "q_group_size", default=128))
    t.settings = f"AWQ with group_size {size}"
    codes = t.codes("qweight", ("int32",))
    inputs, words = codes.shape[-2:]
    groups = _group_count(inputs, size)
    scales = t.get("scales", FLOATS, groups, 8 * words)
    has_zeros = "qzeros" in t or _setting(config, "zero_point", default=True)
    zeros = t.get("qzeros", ("int32",), groups, words) if has_zeros else None
    return Layer("int4", "awq", 8 * words, inputs, size, codes, scales, zeros)


def _gptq(t: Tensors, config: Mapping[str, Any]) -> Layer:
    packing = _text(_setting(config, "checkpoint_format", "format", default="gptq"))
    if config.get("is_marlin_format") or packing not in ("gptq", "gptq_v2"):
        _refuse(f'GPTQ in the format "{"marlin" if config.get("is_marlin_format") else packing}"')
    if (bits := _bits(config, "bits", default=4)) not in (4, 8):
        _refuse(f"{bits}-bit GPTQ")
    size, desc_act = _group_size(_setting(config, "group_size", default=-1)), config.get("desc_act")
    if bits == 8 and size != -1:
        _refuse(f"8-bit GPTQ with groups (group_size {size})")
    t.settings = f"{bits}-bit GPTQ with group_size {size} and desc_act {desc_act}"
    per_word, codes = 32 // bits, t.codes("qweight", ("int32",))
    inputs, outputs, group_of = codes.shape[-2] * per_word, codes.shape[-1], None
    if desc_act or "g_idx" in t:
        listed = (0, *t.get("g_idx", _INDICES).shape)[-1]
        inputs = listed if inputs - per_word < listed < inputs else inputs
        group_of = t.group_of("g_idx", inputs, size, may_scatter=desc_act is None or desc_act)
    groups = _group_count(inputs, size)
    scales = t.get("scales", FLOATS, groups, outputs)
    zeros = t.get("qzeros", ("int32",), groups, ceil_div(outputs, per_word))

    # The first format stores each zero less one.
    words, ones = arrays.to_host(zeros).view("uint32"), 0xFFFFFFFF // (2**bits - 1)
    middle = ones << bits - 1
    if (words == middle - ones * (packing == "gptq")).all():
        zeros = None
    elif bits == 8:
        _refuse("8-bit GPTQ with zero points (in qzeros)")
    elif packing == "gptq" and config.get("sym") and (words == middle).all():
        warnings.warn(
            'load_weight: qzeros look like those of checkpoint_format "gptq_v2", but are read as '
            'the config says, as "gptq"',
            stacklevel=2,
        )
    return Layer(f"int{bits}", packing, outputs, inputs, size, codes, scales, zeros, group_of)


def _compressed_tensors(t: Tensors, config: Mapping[str, Any]) -> Layer:
    """Nothing tells a layer's group of a mixed config, so it is the first that its tensors fit."""
    if "input_zero_point" in t:
        _refuse("input_zero_point (of asymmetric activations)")
    groups, errors = config.get("config_groups"), []
    for group in groups.values() if isinstance(groups, Mapping) else ():
        if isinstance(group, Mapping) and isinstance(scheme := group.get("weights"), Mapping):
            try:
                return _scheme(t, scheme, _text(group.get("format") or config.get("format")))
            except (TypeError, ValueError) as error:
                errors.append(error)
    if not errors:
        raise ValueError("load_weight: config_groups has no group with weights")
    raise type(errors[0])("; ".join(dict.fromkeys(map(str, errors))))


def _scheme(t: Tensors, scheme: Mapping[str, Any], stored: str) -> Layer:
    bits, kind = _bits(scheme, "num_bits", default=8), _text(scheme.get("type") or "int")
    size, is_symmetric = scheme.get("group_size"), _setting(scheme, "symmetric", default=True)
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = _text(scheme.get("strategy") or implied)
    size = _group_size(size) if strategy == "group" else -1
    if "nvfp4" in stored or strategy == "tensor_group":
        _refuse(f'NVFP4 (format "{stored}")')
    is_packed = stored == "pack-quantized"
    if not is_packed and stored not in ("int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f'the format "{stored}" of compressed-tensors')
    readable = [(8, "int"), (4, "int") if is_packed else (8, "float")]
    if (bits, kind) not in readable:
        _refuse(f'{bits}-bit {kind} in the format "{stored}"')
    if bits == 8 and (strategy == "group" or not is_symmetric):
        what = f"groups (group_size {size})" if is_symmetric else "zero points (not symmetric)"
        _refuse(f"an 8-bit {kind} weight with {what}")
    if strategy not in ("tensor", "channel", "block" if kind == "float" else "group"):
        _refuse(f'the strategy "{strategy}" for {kind} weights')
    actorder = _text(scheme.get("actorder"))
    t.settings = (
        f'"{stored}" with num_bits {bits}, strategy "{strategy}", group_size {size}, symmetric '
        f"{is_symmetric} and actorder {scheme.get('actorder')}"
    )

    if is_packed:
        t.codes("weight_packed", ("int32",))
        shape = arrays.to_host(t.get("weight_shape", _INDICES)).ravel().tolist()
        if len(shape) < 2 or min(shape) < 0:
            raise t.disagree("weight_shape", f"holds {shape}, expected N and K")
        outputs, inputs = shape[-2:]
        t.settings += f", and weight_shape {shape[-2:]}"
        codes = t.get("weight_packed", ("int32",), outputs, ceil_div(inputs, 32 // bits))
    else:
        codes = t.codes("weight", (FLOAT8, "uint8") if kind == "float" else ("int8",))
        outputs, inputs = codes.shape[-2:]
    format, packing = FLOAT8 if kind == "float" else f"int{bits}", "compressed_tensors"
    layer = Layer(format, packing if is_packed else "plain", outputs, inputs, size, codes, None)

    groups = _group_count(inputs, size)
    if strategy == "tensor":
        layer.scales = t.one_scale("weight_scale", FLOATS)
    elif strategy == "block":
        _check_blocks("block_structure", scheme.get("block_structure"))
        blocks = ceil_div(outputs, BLOCK), ceil_div(inputs, BLOCK)
        layer.scales, layer.group_size = t.get("weight_scale", FLOATS, *blocks), BLOCK
    else:
        layer.scales = t.get("weight_scale", FLOATS, outputs, groups)

    # Early writers also saved zero points of 0, and a g_idx of -1, where there were none.
    if not is_symmetric:
        layer.zeros = t.get("weight_zero_point", ("int32",), ceil_div(outputs, 8), groups)
    elif "weight_zero_point" in t and not _is_all(t, "weight_zero_point", 0):
        raise t.disagree("weight_zero_point", "is there, but should not be")
    may_scatter = actorder in ("group", "dynamic", "true")
    if may_scatter or ("weight_g_idx" in t and not _is_all(t, "weight_g_idx", -1)):
        layer.group_of = t.group_of("weight_g_idx", inputs, size, may_scatter)
    return layer


def _is_all(t: Tensors, name: str, value: int) -> bool:
    array = t.get(name, (*_INDICES, *FLOATS, "int8", "uint8", FLOAT8))
    return int((array == value).sum()) == math.prod(array.shape)


_READERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}

#: The keys that give away a config from before `quant_method`.
_EARLY_KEYS = {
    "config_groups": "compressed-tensors",
    "load_in_8bit": "bitsandbytes",
    **dict.fromkeys(("w_bit", "zero_point"), "awq"),
    **dict.fromkeys(("desc_act", "damp_percent", "sym"), "gptq"),
}


def reader_for(config: Mapping[str, Any]) -> Callable[[Tensors, Mapping[str, Any]], Layer]:
    early = next((method for key, method in _EARLY_KEYS.items() if key in config), None)
    method = _text(_setting(config, "quant_method", default=early)).replace("_", "-")
    if "fp4" in _text(config.get("quant_algo")):
        _refuse(f'NVFP4 (quant_algo "{config["quant_algo"]}")')
    if method == "none":
        raise ValueError(
            f"load_weight: quant_method is None in a quantization_config of {_some_keys(config)}. "
            'Pass the entry "quantization_config" of config.json'
        )
    if method not in _READERS:
        name = {"gguf": "GGUF", "nvfp4": "NVFP4"}.get(method)
        raise ValueError(
            f"load_weight: {name or 'this'} is not supported: quant_method is "
            f"{config.get('quant_method', early)!r}, expected one of {', '.join(_READERS)}"
        )
    return _READERS[method]
