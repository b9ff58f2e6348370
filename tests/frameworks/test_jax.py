import numpy as np
import pytest
from calls import Sample, every_operator
from harness import as_tuple, assert_same_bits, fetch, normal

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
    items = [
        sample.arrays,
        [a[::-1].copy() if i in chosen else a for i, a in enumerate(sample.arrays)],
    ]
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
    with pytest.raises(ValueError, match=r"rms_norm: weight has shape \[2, 8\], expected \[8\]"):
        jax.eval_shape(tk.rms_norm, x, x)
    with pytest.raises(TypeError, match="rms_norm: x has dtype int32"):
        jax.eval_shape(tk.rms_norm, jax.ShapeDtypeStruct((2, 8), "int32"))
    with pytest.raises(ValueError, match="rms_norm: out is given, but JAX arrays are immutable"):
        jax.eval_shape(lambda a: tk.rms_norm(a, out=a), x)


def test_gradients_raise(jax_host, jax):
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.grad(lambda x: tk.rms_norm(x).sum())(jax_host.put(np.ones(8, np.float32)))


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
