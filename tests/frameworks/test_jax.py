import pickle

import numpy as np
import pytest
from calls import Sample, every_operator
from harness import as_tuple, assert_same_bits, fetch, normal
from programs import python

import tvm_kernels as tk


@pytest.fixture
def jax(jax_host):
    return jax_host.jax


@every_operator
def test_jit(jax_host, jax, name):
    sample = Sample(name)
    arrays = sample.on(jax_host)
    jitted = fetch(jax_host, jax.jit(sample.function)(*arrays))
    assert_same_bits(jitted, fetch(jax_host, sample.function(*arrays)))
    assert_same_bits(fetch(jax_host, arrays), sample.arrays)


@every_operator
@pytest.mark.parametrize("batched", ["first", "last", "all"])
def test_vmap(jax_host, jax, name, batched):
    sample = Sample(name)
    chosen = range(len(sample.arrays))[
        {"first": slice(1), "last": slice(-1, None), "all": slice(None)}[batched]
    ]
    others = [a[::-1].copy() for a in sample.arrays]
    if name in ("varlen_attention", "paged_attention"):
        others[-1] = sample.arrays[-1] // 2  # Offsets may not decrease.
    items = [sample.arrays, [others[i] if i in chosen else a for i, a in enumerate(sample.arrays)]]
    stacked = [
        np.stack(pair) if i in chosen else pair[0]
        for i, pair in enumerate(zip(*items, strict=True))
    ]
    axes = [0 if i in chosen else None for i in range(len(stacked))]
    results = as_tuple(
        fetch(jax_host, jax.vmap(sample.function, axes)(*map(jax_host.put, stacked)))
    )
    for i, item in enumerate(items):
        alone = fetch(jax_host, sample.function(*map(jax_host.put, item)))
        assert_same_bits([r if r is None else r[i] for r in results], alone)


@pytest.mark.parametrize("name", ["layer_norm", "norm_modulate", "residual_gate_add", "rope"])
def test_vmap_does_not_repeat_what_all_rows_share(jax, name):
    def one(x, w):
        if name == "rope":
            return tk.rope(x[None], w[:32], w[:32])
        return getattr(tk, name)(x, x if name == "residual_gate_add" else w, w)

    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(4096, 64), (64,)]]
    compiled = jax.jit(jax.vmap(one, (0, None))).lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


def test_scan_with_donated_caches(jax_host, jax, rng):
    def step(caches, new):
        k, slot = new
        caches = tk.append_kv(*caches, k, -k, slot)
        return caches, tk.decode_attention(k, *caches, None, slot + 1)

    values, keys = (
        normal(rng, (2, 1, 4096, 2, 64), "float32"),
        normal(rng, (6, 1, 2, 64), "float32"),
    )
    slots = np.arange(6, dtype=np.int32)[:, None]
    caches, new = (
        tuple(jax_host.put(cache) + 0 for cache in values),
        tuple(map(jax_host.put, (keys, slots))),
    )
    pointers = [cache.unsafe_buffer_pointer() for cache in caches]
    compiled = (
        jax.jit(lambda *a: jax.lax.scan(step, *a), donate_argnums=0).lower(caches, new).compile()
    )
    caches, outputs = compiled(caches, new)
    assert [cache.unsafe_buffer_pointer() for cache in caches] == pointers
    assert not [
        line for line in compiled.as_text().splitlines() if "4096,2,64" in line and " copy(" in line
    ]

    expected = [step(values, pair)[1] for pair in zip(keys, slots, strict=True)]
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    assert_same_bits(fetch(jax_host, caches), tuple(values))


def test_errors_come_while_tracing(jax_host, jax):
    x = jax.ShapeDtypeStruct((2, 8), "float32")
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \[3, 8\], expected "):
        jax.eval_shape(tk.rms_norm, x, jax.ShapeDtypeStruct((3, 8), "float32"))
    with pytest.raises(TypeError, match="rms_norm: x has dtype int32"):
        jax.eval_shape(tk.rms_norm, jax.ShapeDtypeStruct((2, 8), "int32"))
    with pytest.raises(ValueError, match="rms_norm: out is given, but JAX arrays are immutable"):
        jax.eval_shape(lambda a: tk.rms_norm(a, out=a), x)


@pytest.mark.parametrize("inner", ["plain", "jit", "vmap"])
def test_gradients_raise(jax_host, jax, inner):
    norm = tk.rms_norm if inner == "plain" else getattr(jax, inner)(tk.rms_norm)
    x = jax_host.put(np.full((2, 8), 3, np.float32))
    with pytest.raises(ValueError, match=r"rms_norm: .*forward only.* cannot be differentiated"):
        jax.grad(lambda x: norm(x).sum())(x)
    gradient = jax.grad(lambda x: (x * norm(jax.lax.stop_gradient(x))).sum())(x)
    assert (gradient == norm(x)).all()


def test_symbolic_shapes_are_named(jax):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), "float32")
    with pytest.raises(ValueError, match=r"rms_norm: x has the symbolic shape \(b, 8\)"):
        jax.export.export(jax.jit(tk.rms_norm))(x)


def test_a_donated_array_is_named(jax_host, jax, get_host):
    x, weight = (jax_host.put(np.ones(8, np.float32)) + 0 for _ in range(2))
    tk.rms_norm(x, weight)
    jax.jit(lambda a: a + 1, donate_argnums=0)(weight)
    for first in (x, get_host(f"torch-{jax_host.device}").put(np.ones(8, np.float32))):
        with pytest.raises(ValueError, match="rms_norm: weight was donated or deleted"):
            tk.rms_norm(first, weight)


@every_operator
def test_export(jax_host, jax, module, name):
    module("flatbuffers")
    sample = Sample(name)
    arrays = sample.on(jax_host)

    def function(*arrays):
        return jax.tree.leaves(sample.function(*arrays))

    with jax.default_device(jax_host.target):
        saved = jax.export.export(jax.jit(function), platforms=[jax_host.device])(
            *arrays
        ).serialize()
        results = jax.export.deserialize(saved).call(*arrays)
    assert_same_bits(fetch(jax_host, results), fetch(jax_host, function(*arrays)))


LOADS = """
import sys; sys.modules["torch"] = None
import {}, pickle
from jax.experimental import serialize_executable
with open(sys.argv[1], "rb") as file:
    executable, exported, x, expected = pickle.load(file)
x = jax.numpy.asarray(x)
assert (serialize_executable.deserialize_and_load(*executable)(x) == expected).all()
assert (jax.export.deserialize(exported).call(x) == expected).all()
"""


@pytest.mark.parametrize(
    "imports", ["jax, tvm_kernels", "tvm_kernels, jax", "tvm_kernels, jax_tvm_ffi, jax"]
)
def test_saved_programs_run_after_the_import(jax_host, jax, module, imports, tmp_path, rng):
    from jax.experimental import serialize_executable

    module("flatbuffers")
    x = jax_host.put(normal(rng, (2, 8), "float32"))
    function = jax.jit(lambda a: tk.gated_activation(a, activation="gelu_tanh"))
    executable = serialize_executable.serialize(function.lower(x).compile())
    exported = jax.export.export(function, platforms=[jax_host.device])(x).serialize()
    saved = (executable, exported, np.asarray(x), np.asarray(function(x)))
    (tmp_path / "saved").write_bytes(pickle.dumps(saved))
    python("-c", LOADS.format(imports), tmp_path / "saved", JAX_PLATFORMS=jax_host.device)


def test_a_scan_over_layers_updates_one_pool_in_place(jax_host, jax, rng):
    """As the manual has it: each layer adds its offset to the pages and the slots."""
    layers, pages, page_size = 3, 2, 16

    def layer(caches, inputs):
        first_page, k = inputs
        caches = tk.append_kv(*caches, k, -k, first_page[None] * page_size)
        table, lengths = first_page[None, None], np.ones(1, np.int32)
        return caches, tk.decode_attention(k, *caches, table, lengths)

    shape, keys = (layers * pages, page_size, 2, 64), normal(rng, (layers, 1, 2, 64), "float32")
    caches = tuple(jax_host.put(np.zeros(shape, "f")) + 0 for _ in range(2))
    inputs = tuple(map(jax_host.put, (pages * np.arange(layers, dtype=np.int32), keys)))
    step = jax.jit(lambda *a: jax.lax.scan(layer, *a), donate_argnums=0)
    lines = step.lower(caches, inputs).compile().as_text().splitlines()
    assert not [line for line in lines if "6,16,2,64" in line and " copy(" in line]
    (k_cache, _), outputs = step(caches, inputs)
    np.testing.assert_allclose(outputs, -keys, rtol=1e-6)
    assert_same_bits(np.asarray(k_cache)[::pages, :1], keys)


def test_tensors_beside_jax_arrays(jax_host, jax, get_host, rng):
    other = get_host(f"torch-{jax_host.device}")
    x, weight = jax_host.put(normal(rng, (2, 8), "float32")), normal(rng, 8, "float32")
    parameter = other.torch.nn.Parameter(other.put(weight))
    with pytest.raises(ValueError, match="rms_norm: weight requires grad"):
        tk.rms_norm(x, parameter)
    with other.torch.no_grad():
        assert (tk.rms_norm(x, parameter) == tk.rms_norm(x, jax_host.put(weight))).all()
    for view in (other.put(np.ones(16, "f"))[::2], other.put(np.ones(1, "f")).expand(8)):
        with pytest.raises(ValueError, match=r"rms_norm: weight has strides \[[02]\], expected"):
            tk.rms_norm(x, view)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("source", ["numpy", "torch"])
def test_64_bit_indices_do_not_wrap(jax_host, jax, get_host, source, traced):
    if source == "numpy" and jax_host.device == "cuda" and not traced:
        jax_host = get_host("jax-cpu")  # Only a trace takes NumPy arrays to a GPU.
    other = get_host("numpy-cpu" if source == "numpy" else f"torch-{jax_host.device}")
    cache, new = (jax_host.put(np.full((n, 1, 8), v, "f")) for n, v in ((4, 0), (2, 1)))
    slots = other.put(np.array([2, 1 - 2**32]))

    def append(cache):
        return tk.append_kv(cache[None], cache[None], new, new, slots)[0]

    assert (jax.jit(append) if traced else append)(cache)[0, :, 0, 0].tolist() == [0, 0, 1, 0]


def test_the_other_byte_order_beside_jax_arrays(get_host, rng):
    x, weight = get_host("jax-cpu").put(normal(rng, (2, 8), "float32")), normal(rng, 8, "float32")
    expected = tk.rms_norm(x, weight)
    assert (tk.rms_norm(x, weight.astype(weight.dtype.newbyteorder())) == expected).all()
