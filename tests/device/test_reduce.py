import numpy as np
import pytest

SOURCE = """
using Values = Array<float, 3>;
__global__ void test(const Values* in, Values* out, int lanes) {
  const Values own = in[thread_index()];
  out += 5 * thread_index();
  out[0] = warp_sum(own, lanes), out[1] = warp_max(own, lanes);
  out[2] = block_sum(own), out[3] = block_max(own);
  out[4] = {{block_sum(own[0]), block_max(own[1]), fold(own, Sum{})}};
}"""


@pytest.mark.parametrize(("warps", "lanes"), [(1, 32), (2, 1), (3, 8), (7, 16), (32, 32)])
def test_sums_and_maxima(run_kernel, warps, lanes, rng):
    # Whole numbers, whose sums are exact in any order; all negative, which a zero would hide.
    values = rng.integers(-1000, -1, (32 * warps, 3)).astype(np.float32)
    values[5, 2] = np.nan
    shape = (len(values), 5, 3)
    out = run_kernel("reduce", SOURCE, values, (shape, "float32"), lanes, block=(16, 2 * warps))
    runs, expected = values.reshape(-1, lanes, 3), np.empty(shape)
    expected[:, 0], expected[:, 1] = (np.repeat(r, lanes, 0) for r in (runs.sum(1), runs.max(1)))
    expected[:, 2], expected[:, 3] = values.sum(0), values.max(0)
    expected[:, 4, :2], expected[:, 4, 2] = (values[:, 0].sum(), values[:, 1].max()), values.sum(1)
    np.testing.assert_array_equal(out, expected)


def test_largest_magnitude(run_kernel, rng):
    source = """
    __global__ void test(const float* in, float* out) {
      out[threadIdx.x] = warp_max_magnitude(in[threadIdx.x]);
    }"""
    values = rng.standard_normal((3, 32), np.float32)
    values[1, 9], values[2, 30] = -50, np.nan
    out = run_kernel("reduce", source, values, (values.shape, "float32"), block=96)
    np.testing.assert_array_equal(out, np.abs(values).max(1, keepdims=True).repeat(32, 1))
