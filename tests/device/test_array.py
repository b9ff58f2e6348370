import numpy as np
import pytest
from harness import assert_same_bits, normal

from tvm_kernels._dtypes import numpy_dtype
from tvm_kernels._reference import Expected
from tvm_kernels._reference.expected import wide

C_TYPES = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float8_e4m3fn": "float8_e4m3",
    "float8_e5m2": "float8_e5m2",
    "int8": "int8",
}


def test_arithmetic_of_nested_arrays(run_kernel, rng):
    source = """
    using Nested = Array<Array<float, 4>, 3>;
    __global__ void test(const Nested* in, Nested* out) {
      const Nested a = in[0], b = in[1];
      out[0] = a + b, out[1] = a - 2.0f, out[2] = 3.0f * b, out[3] = a / b, out[4] = -a;
      out[5] = a, out[5] *= b, out[5] /= 4.0f;
    }"""
    values = normal(rng, (2, 3, 4), "float32")
    out = run_kernel("array", source, values, ((6, 3, 4), "float32"), block=1)
    a, b = wide(values)
    Expected(np.array([a + b, a - 2, 3 * b, a / b, -a, a * b / 4]), "float32").check(out)


def test_fill_clear_and_copy(run_kernel):
    source = """
    using Nested = Array<Array<int, 3>, 2>;
    __global__ void test(Nested* out, Array<int8, 3>* odd) {
      fill(out[0], 7);
      clear(out[1]);
      out[2] = filled<Nested>(1);
      copy<1>(out[2][1], Array<int, 2>{{8, 9}});
      clear(*odd);
    }"""
    out, odd = run_kernel("array", source, ((3, 6), "int32"), ((4,), "int8"), block=1)
    assert out.tolist() == [[7] * 6, [0] * 6, [1, 1, 1, 1, 8, 9]]
    assert odd.tolist() == [0, 0, 0, -1]


@pytest.mark.parametrize("dtype", C_TYPES)
def test_cast_of_every_16_bit_value(run_kernel, dtype):
    source = f"""
    template <class T> using Nested = Array<Array<T, 2>, 2>;
    __global__ void test(const Nested<float>* in, Nested<{C_TYPES[dtype]}>* packed,
                         {C_TYPES[dtype]}* single, Nested<float>* back) {{
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      packed[i] = cast<{C_TYPES[dtype]}>(in[i]);
      back[i] = cast<float>(packed[i]);
      for (int k = 0; k < 4; ++k) single[4 * i + k] = cast<{C_TYPES[dtype]}>(in[i][k / 2][k % 2]);
    }}"""
    codes = np.arange(65536, dtype=np.uint16)
    values = np.concatenate(
        [codes.view(numpy_dtype(t)).astype("f") for t in ("float16", "bfloat16")]
    )
    outputs = [(values.shape, name) for name in (dtype, dtype, "float32")]
    packed, single, back = run_kernel("cast", source, values, *outputs, grid=128, block=256)
    limits = {"int8": (-128, 127), "float8_e4m3fn": (-448, 448), "float8_e5m2": (-57344, 57344)}
    with np.errstate(all="ignore"):
        exact = np.clip(values, *limits.get(dtype, (None, None)))
        exact = (np.rint(np.nan_to_num(exact)) if dtype == "int8" else exact).astype(packed.dtype)
        np.testing.assert_array_equal(wide(packed), wide(exact))
        np.testing.assert_array_equal(wide(back), wide(exact))
    assert_same_bits(single, packed)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8"])
def test_cast_to_words(run_kernel, dtype, rng):
    source = f"""
    __global__ void test(const Array<float, 8>* in, Array<uint32, 2>* out) {{
      out[threadIdx.x] = cast_to_words<{C_TYPES[dtype]}>(in[threadIdx.x]);
    }}"""
    values = rng.uniform(-127, 127, (32, 8)).astype(np.float32)
    words = run_kernel("cast", source, values, ((32, 2), "uint32"))
    exact = (np.rint(values) if dtype == "int8" else values).astype(numpy_dtype(dtype))
    assert_same_bits(words.view(exact.dtype), exact)


def test_special_functions(run_kernel, rng):
    source = """
    __global__ void test(const float* in, float* out) {
      out[threadIdx.x] = fast_exp2(in[threadIdx.x]);
      out[threadIdx.x + 512] = fast_reciprocal(in[threadIdx.x]);
    }"""
    x = normal(rng, 512, "float32", 20)
    out = run_kernel("math", source, x, ((2, 512), "float32"), block=512)
    np.testing.assert_allclose(out, [2 ** wide(x), 1 / wide(x)], rtol=2.0**-22)
