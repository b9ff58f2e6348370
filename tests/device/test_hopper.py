"""Barriers, TMA and wgmma."""

import ctypes

import numpy as np
import pytest
from harness import normal
from hosts import poison

import tvm_kernels as tk
from tvm_kernels._library import exported


@pytest.fixture(autouse=True)
def _hopper(request):
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("gpu")
        if exported("_cuda_architecture")(0) != 90:
            pytest.skip("this GPU is not sm_90")


def test_each_warpgroup_votes_alone(run_kernel):
    source = """
    __global__ void test(int* out) {
      for (int voter = 0; voter <= 256; ++voter)
        out[256 * voter + threadIdx.x] = warpgroup_any(threadIdx.x / 128, threadIdx.x == voter);
    }"""
    out = run_kernel("wgmma", source, ((257, 256), "int32"), block=256, oldest=90)
    assert (out == (np.arange(257)[:, None] // 128 == np.arange(256) // 128)).all()


def test_a_pipeline_hands_over_every_turn(run_kernel, rng):
    source = """
    __global__ void test(const float* in, float* out) {
      __shared__ Pipeline<3> pipeline;
      __shared__ float buffers[3][32];
      if (threadIdx.x == 0) pipeline.init(32, 64);
      __syncthreads();
      const int lane = lane_index(), warp = threadIdx.x / 32;
      for (int turn = 0; turn < 50; ++turn) {
        if (warp == 2) {
          Barrier& is_full = pipeline.acquire(turn);
          buffers[pipeline.stage(turn)][lane] = in[32 * turn + lane];
          is_full.arrive();
        } else {
          pipeline.wait(turn);
          if (warp == 1) __nanosleep(200);
          out[32 * (50 * warp + turn) + lane] = buffers[pipeline.stage(turn)][31 - lane];
          pipeline.release(turn);
        }
      }
    }"""
    values = rng.random((50, 32), np.float32)
    out = run_kernel("barrier", source, values, ((2, 50, 32), "float32"), block=96, oldest=90)
    assert (out == values[:, ::-1]).all()


def test_a_barrier_waits_for_asynchronous_copies(run_kernel, rng):
    source = """
    #include <tvm_kernels/device/async_copy.cuh>
    __global__ void test(const float* in, float* out) {
      __shared__ Barrier is_full;
      __shared__ Array<float, 4> buffer[2048];
      if (threadIdx.x == 0) is_full.init(32);
      __syncthreads();
      if (threadIdx.x < 32) {
        for (int i = lane_index(); i < 2048; i += 32)
          copy_async<16>(shared_address(buffer + i), in + 4 * i);
        is_full.arrive_after_copies();
      }
      is_full.wait(0);
      for (int i = 2047 - threadIdx.x; i >= 0; i -= 64)
        reinterpret_cast<Array<float, 4>*>(out)[i] = buffer[i];
    }"""
    values = rng.random(8192, np.float32)
    out = run_kernel("barrier", source, values, ((8192,), "float32"), block=64, oldest=90)
    assert (out == values).all()


def test_a_warp_arrives_without_waiting(run_kernel, rng):
    source = """
    __global__ void test(const float* in, float* out) {
      __shared__ float passed[32];
      if (threadIdx.x >= 32) {
        __nanosleep(1000);
        passed[lane_index()] = in[lane_index()];
        arrive_at_warps(1, 2);
      } else {
        sync_warps(1, 2);
        out[lane_index()] = passed[lane_index()];
      }
    }"""
    values = rng.random(32, np.float32)
    assert (run_kernel("shared", source, values, ((32,), "float32"), block=64) == values).all()


def test_the_swizzle_of_a_shared_tile(run_kernel):
    source = """
    __global__ void test(uint32* out) {
      __shared__ SharedTile<bfloat16, 16, 128> tile;
      for (int i = threadIdx.x; i < 16 * 128; i += 32) {
        const int row = i / 128, column = i % 128;
        out[i] = tile.address(row, column) - tile.panel(0);
        out[2048 + i] = tile.moved(tile.address(row % 8, column % 16), row & 8, column & -16) -
                        tile.panel(0);
      }
    }"""
    row, column = np.indices((16, 128))
    expected = column // 64 * 2048 + row * 128 + (column // 8 % 8 ^ row % 8) * 16 + column % 8 * 2
    assert (run_kernel("shared_tile", source, ((2, 16, 128), "uint32")) == expected).all()


#: Both products of attention, of `a` [64, 128] and `b` [N, 128]: twice a . b^T, and c . b.
PRODUCTS = """
#include <tvm_kernels/device/barrier.cuh>
template <int kRows>
__device__ void fill_tile(SharedTile<T, kRows, 128>& tile, const T* from) {
  for (int i = 8 * threadIdx.x; i < 128 * kRows; i += 8 * blockDim.x)
    store_shared(tile.address(i / 128, i % 128), *reinterpret_cast<const Array<T, 8>*>(from + i));
}
__global__ void test(const T* a, const T* b, const float* c, float* scores_out, float* sums_out) {
  __shared__ SharedTile<T, 64, 128> left;
  __shared__ SharedTile<T, N, 128> right;
  fill_tile(left, a), fill_tile(right, b);
  publish_shared();
  __syncthreads();
  const auto row = [](int i) { return threadIdx.x / 32 * 16 + Tile<1, 1>::row(i); };
  Tile<1, N / 8> scores;
  Tile<1, 16> sums;
  fill(sums.fragments, 7.0f);
  scores.each([&](float& v, int i, int j) { v = c[N * row(i) + scores.column(j)]; });
  auto weights = as_left_factor<T>(scores);
  begin_products(scores, sums, weights);
  multiply_rows(scores, left, 0, right, false);
  multiply_rows(scores, left, 0, right, true);
  commit_products();
  multiply(sums, weights, right, false);
  commit_products();
  wait_for_products<1>(scores);
  scores.each([&](float& v, int i, int j) { scores_out[N * row(i) + scores.column(j)] = v; });
  wait_for_products(sums, weights);
  sums.each([&](float& v, int i, int j) { sums_out[128 * row(i) + sums.column(j)] = v; });
}"""


@pytest.mark.parametrize(("dtype", "keys"), [("float16", 64), ("bfloat16", 80), ("bfloat16", 96)])
def test_wgmma(run_kernel, dtype, keys, rng):
    a, b, c = (normal(rng, shape, dtype) for shape in ((64, 128), (keys, 128), (64, keys)))
    scores, sums = run_kernel(
        "wgmma",
        f"using T = {dtype}; constexpr int N = {keys};\n{PRODUCTS}",
        a,
        b,
        c.astype(np.float32),
        ((64, keys), "float32"),
        ((64, 128), "float32"),
        block=128,
        oldest=90,
    )
    a, b, c = (array.astype(np.float64) for array in (a, b, c))
    np.testing.assert_allclose(scores, 2 * a @ b.T, rtol=0, atol=2e-4)
    np.testing.assert_allclose(sums, c @ b, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "name", "columns"),
    [
        ("int8", "int8", 8),
        ("int8", "int8", 224),
        ("float8_e4m3fn", "float8_e4m3", 32),
        ("bfloat16", "bfloat16", 16),
    ],
)
def test_wgmma_of_other_widths(run_kernel, dtype, name, columns, rng):
    """With 16 bits, the left factor is in registers, and meets the second half of the terms."""
    source = (
        f"using T = {name}; constexpr int N = {columns};"
        + """
    #include <tvm_kernels/device/barrier.cuh>
    template <class Element>
    __device__ void product(Tile<1, N / 8>& sums, const SharedTile<Element, 64, 128>& left,
                            const SharedTile<Element, N, 128>& right) {
      if constexpr (sizeof(Element) == 1) {
        begin_products(sums);
        multiply_rows(sums, left, 0, right, false);
      } else {
        Array<FragmentA, 4> a;
        const int row = threadIdx.x / 32 * 16 + lane_index() % 16;
        #pragma unroll
        for (int k = 0; k < 4; ++k)
          a[k] = load_matrices<4>(left.address(row, 64 + 16 * k + lane_index() / 16 * 8));
        begin_products(sums, a);
        multiply_rows(sums, a, right, 64, false);
      }
      commit_products();
      wait_for_products(sums);
    }
    __global__ void test(const T* a, const T* b, float* out) {
      __shared__ SharedTile<T, 64, 128> left;
      __shared__ SharedTile<T, N, 128> right;
      for (int i = 0; i < 64; ++i)
        store_shared(left.address(i, threadIdx.x), Array<T, 1>{{a[128 * i + threadIdx.x]}});
      for (int i = 0; i < N; ++i)
        store_shared(right.address(i, threadIdx.x), Array<T, 1>{{b[128 * i + threadIdx.x]}});
      publish_shared();
      __syncthreads();
      Tile<1, N / 8> sums{};
      product(sums, left, right);
      sums.each([&](float v, int i, int j) {
        out[N * (threadIdx.x / 32 * 16 + sums.row(i)) + sums.column(j)] =
            kSame<T, int8> ? __float_as_int(v) : v;
      });
    }"""
    )
    a, b = (rng.integers(-8, 9, (rows, 128)) for rows in (64, columns))
    factors = (array.astype(np.float32).astype(dtype) for array in (a, b))
    out = run_kernel("wgmma", source, *factors, ((64, columns), "float32"), block=128, oldest=90)
    first = 64 if dtype == "bfloat16" else 0
    assert (out == a[:, first:] @ b[:, first:].T).all()


def test_matrices_are_stored_and_copies_arrive(run_kernel, rng):
    source = """
    #include <tvm_kernels/device/async_copy.cuh>
    #include <tvm_kernels/device/math.cuh>
    #include <tvm_kernels/device/mma.cuh>
    __global__ void test(const short* in, short* out, uint32* bits) {
      __shared__ Array<short, 8> rows[3][32];
      __shared__ Barrier arrived;
      const int lane = lane_index();
      if (elect_lane()) arrived.init(32), *bits = select_bits(0x0ff0, in[0], in[1]);
      __syncthreads();
      copy_async<16>(shared_address(&rows[0][lane]), in + 8 * lane);
      arrived.arrive_after_copies();
      arrived.wait(0);
      const auto matrices = load_matrices<4>(shared_address(&rows[0][lane]));
      store_matrices(shared_address(&rows[1][lane]), matrices);
      store_matrices<true>(shared_address(&rows[2][lane]), matrices);
      __syncthreads();
      for (int i = 0; i < 16; ++i)
        out[i / 8 * 256 + 8 * lane + i % 8] = rows[1 + i / 8][lane][i % 8];
    }"""
    values = rng.integers(0, 2**15, (4, 8, 8), np.int16)
    results = ((2, 4, 8, 8), "int16"), ((1,), "uint32")
    out, bits = run_kernel("barrier", source, values, *results, block=32, oldest=90)
    assert (out[0] == values).all() and (out[1] == values.swapaxes(1, 2)).all()
    assert bits == values.flat[0] & 0x0FF0 | values.flat[1] & ~0x0FF0


#: Moves the box of 16 rows at (-3, 0) to (5, 64), and reads it as a tile on its way.
BOXES = """
#include <tvm_kernels/device/shared_tile.cuh>
#include <tvm_kernels/device/tma.cuh>
using namespace tvm_kernels::device;
__global__ void test(const uint8* map_bytes, short* seen) {
  __shared__ SharedTile<short, 16, 64> tile;
  __shared__ Barrier arrived;
  const TensorMap& map = *reinterpret_cast<const TensorMap*>(map_bytes);
  if (threadIdx.x == 0) prefetch_map(map), arrived.init(1);
  __syncthreads();
  if (threadIdx.x == 0) {
    prefetch_box(map, Array<int, 2>{{0, 0}});
    arrived.arrive_expecting(sizeof tile);
    load_box(tile.panel(0), map, Array<int, 2>{{0, 0}}, arrived);
    arrived.wait(0);
    arrived.arrive_expecting(sizeof tile);
    load_box(tile.panel(0), map, Array<int, 2>{{0, -3}}, arrived, eviction_policy(true));
  }
  __syncwarp();
  arrived.wait(1);
  for (int i = threadIdx.x; i < 1024; i += 32)
    seen[i] = load_shared<short, 1>(tile.address(i / 64, i % 64))[0];
  if (threadIdx.x > 0) return;
  store_box(map, Array<int, 2>{{64, 5}}, tile.panel(0));
  wait_for_box_stores();
}"""


#: The first block of a cluster loads that box for both, once the second is ready.
BROADCAST = """
#include <tvm_kernels/device/cluster.cuh>
#include <tvm_kernels/device/shared_tile.cuh>
#include <tvm_kernels/device/tma.cuh>
using namespace tvm_kernels::device;
__global__ void __cluster_dims__(2) test(const uint8* map_bytes, short* seen) {
  __shared__ SharedTile<short, 16, 64> tile;
  __shared__ Barrier arrived, ready;
  if (threadIdx.x == 0) arrived.init(1), ready.init(2);
  sync_cluster();
  if (threadIdx.x == 0) arrived.arrive_expecting(sizeof tile), ready.arrive_in_block(0);
  if (threadIdx.x == 0 && cluster_rank() == 0) {
    ready.wait(0);
    broadcast_box(tile.panel(0), *reinterpret_cast<const TensorMap*>(map_bytes),
                  Array<int, 2>{{0, -3}}, arrived, 0b11);
  }
  arrived.wait(0);
  for (int i = threadIdx.x; i < 1024; i += 32)
    seen[1024 * cluster_rank() + i] = load_shared<short, 1>(tile.address(i / 64, i % 64))[0];
  sync_cluster();
}"""


@pytest.mark.parametrize("source", [BOXES, BROADCAST], ids=["boxes", "broadcast"])
def test_tma_compiles(nvrtc, source):
    assert isinstance(tk.compile_kernel(source, "test", architectures=[90]), tk.Kernel)


@pytest.mark.gpu
def test_tma_fills_and_clips_boxes(get_host, nvrtc, rng):
    host, values = get_host("torch-cuda"), rng.integers(1, 1000, (18, 128), np.int16)
    array, tensor_map = host.put(values), np.zeros(192, np.uint8)
    tensor_map = tensor_map[-tensor_map.ctypes.data % 64 :][:128]
    wide, narrow, uint16, swizzle_128 = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2, 1, 3
    assert not ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(
        *(ctypes.c_void_p(tensor_map.ctypes.data), uint16, 2, ctypes.c_void_p(array.data_ptr())),
        *(wide(128, 18), wide(256), narrow(64, 16), narrow(1, 1), 0, swizzle_128, 0, 0),
    )
    tensor_map = host.torch.from_numpy(tensor_map).cuda()
    seen = host.put(poison((3, 16, 64), np.dtype(np.int16)))
    tk.compile_kernel(BROADCAST, "test")(tensor_map, seen[1:], grid=2, block=32)
    tk.compile_kernel(BOXES, "test")(tensor_map, seen[0], grid=1, block=32)
    box = np.pad(values[:13, :64], ((3, 0), (0, 0)))
    values[5:, 64:] = box[:13]
    assert (host.get(seen) == box).all() and (host.get(array) == values).all()
