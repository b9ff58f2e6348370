import numpy as np
import pytest

SIZES = (1, 2, 4, 8, 16, 48)


def random_bytes(rng, *shape):
    return rng.integers(0, 255, shape, np.uint8)


@pytest.mark.parametrize("size", SIZES)
def test_global_vectors_with_every_policy(run_kernel, size, rng):
    source = f"""
    constexpr int N = {size};
    __global__ void test(const uint8* in, uint8* out) {{
      in += threadIdx.x * N, out += threadIdx.x * N;
      prefetch_l2(in);
      store(out, load<N>(in));
      store(out + 32 * N, load<N, Cache::kReadOnly>(in + 32 * N));
      store<Cache::kStreaming>(out + 64 * N, load<N, Cache::kStreaming>(in + 64 * N));
      store<Cache::kL2Only>(out + 96 * N, load<N, Cache::kL2Only>(in + 96 * N));
    }}"""
    data = random_bytes(rng, 128, size)
    out = run_kernel("global", source, data, ((129, size), "uint8"))
    assert (out[:128] == data).all() and (out[128] == 255).all()


@pytest.mark.parametrize("size", SIZES)
def test_shared_vectors_and_barriers_of_some_warps(run_kernel, size, rng):
    source = f"""
    using Vector = Array<uint8, {size}>;
    __global__ void test(const Vector* in, Vector* out) {{
      __shared__ Vector staged[128];
      store_shared(shared_address(staged + threadIdx.x), in[threadIdx.x]);
      sync_warps(1 + threadIdx.x / 64, 2);
      const uint32 other = shared_address(staged) + (threadIdx.x ^ 63) * {size};
      out[threadIdx.x] = load_shared<uint8, {size}>(other);
    }}"""
    data = random_bytes(rng, 128, size)
    out = run_kernel("shared", source, data, (data.shape, "uint8"), block=128)
    assert (out == data[np.arange(128) ^ 63]).all()


@pytest.mark.parametrize("size", [4, 8, 16])
def test_asynchronous_copies_fill_with_zeros(run_kernel, size, rng):
    source = f"""
    #include <tvm_kernels/device/shared.cuh>
    using Vector = Array<uint8, {size}>;
    __global__ void test(const Vector* in, Vector* out) {{
      __shared__ Vector staged[64];
      const int i = threadIdx.x;
      copy_async<{size}>(shared_address(staged + i), in + i);
      commit_copies();
      copy_async<{size}>(shared_address(staged + 32 + i), in + 32 + i, i % ({size} + 1));
      commit_copies();
      wait_for_copies<1>();
      out[i] = staged[i];
      wait_for_copies();
      out[32 + i] = staged[32 + i];
    }}"""
    data = random_bytes(rng, 2, 32, size)
    out = run_kernel("async_copy", source, data, (data.shape, "uint8"))
    data[1][np.arange(size) >= np.arange(32)[:, None] % (size + 1)] = 0
    assert (out == data).all()


@pytest.mark.parametrize("size", [4, 8, 16])
def test_loads_and_copies_under_a_condition(run_kernel, size, rng):
    source = f"""
    #include <tvm_kernels/device/global.cuh>
    #include <tvm_kernels/device/shared.cuh>
    using Vector = Array<uint8, {size}>;
    __global__ void test(const Vector* in, Vector* out) {{
      __shared__ Vector staged[32];
      const int i = threadIdx.x;
      Vector loaded = staged[i] = filled<Vector>(7);
      load_if(i % 3 == 0, loaded, &in[i][0]);
      copy_async_or_clear<{size}>(shared_address(staged + i), in + i, i % 3 == 0);
      commit_copies();
      wait_for_copies();
      out[i] = loaded, out[32 + i] = staged[i];
    }}"""
    data, holds = random_bytes(rng, 32, size), np.arange(32)[:, None] % 3 == 0
    out = run_kernel("async_copy", source, data, ((2, 32, size), "uint8"))
    assert (out == [np.where(holds, data, 7), np.where(holds, data, 0)]).all()


def test_copy_of_a_stream(run_kernel, rng):
    source = """
    #include <tvm_kernels/device/shared.cuh>
    using Vector = Array<uint8, 16>;
    __global__ void test(const Vector* in, Vector* out) {
      __shared__ Vector staged[32];
      const int i = threadIdx.x;
      staged[i] = filled<Vector>(7);
      stream_async_or_clear(shared_address(staged + i), in + i, i % 3 == 0);
      commit_copies();
      wait_for_copies();
      out[i] = staged[i];
    }"""
    data = random_bytes(rng, 32, 16)
    out = run_kernel("async_copy", source, data, ((32, 16), "uint8"))
    assert (out == np.where(np.arange(32)[:, None] % 3 == 0, data, 0)).all()


def test_copy_that_may_be_skipped(run_kernel, rng):
    source = """
    #include <tvm_kernels/device/shared.cuh>
    using Vector = Array<uint8, 16>;
    __global__ void test(const Vector* in, Vector* out) {
      __shared__ Vector staged[32];
      const int i = threadIdx.x;
      staged[i] = filled<Vector>(7);
      copy_async_if(i % 3 == 0, shared_address(staged + i), in + i);
      commit_copies();
      wait_for_copies();
      out[i] = staged[i];
    }"""
    data = random_bytes(rng, 32, 16)
    out = run_kernel("async_copy", source, data, ((32, 16), "uint8"))
    assert (out == np.where(np.arange(32)[:, None] % 3 == 0, data, 7)).all()


def test_mailboxes_of_a_cluster(run_kernel, rng):
    source = """
    #include <tvm_kernels/device/dependency.cuh>
    __global__ void __cluster_dims__(4, 1, 1) test(const float* in, float* out) {
      __shared__ Mailbox mailbox;
      __shared__ float received[4];
      wait_for_previous_kernel();
      release_next_kernel();
      if (threadIdx.x == 0) mailbox.open(sizeof received);
      __syncwarp();
      cluster_arrive();
      cluster_wait();
      if (threadIdx.x < 4) mailbox.send(threadIdx.x, received + cluster_rank(), in[blockIdx.x]);
      mailbox.wait();
      if (threadIdx.x < 4) out[4 * blockIdx.x + threadIdx.x] = received[threadIdx.x];
    }"""
    values = rng.random((2, 1, 4), np.float32)
    out = run_kernel("cluster", source, values, ((2, 4, 4), "float32"), grid=8, oldest=90)
    assert (out == values).all()


def test_a_mailbox_serves_later_exchanges(run_kernel, rng):
    source = """
    __global__ void __cluster_dims__(2, 1, 1) test(const float* in, float* out) {
      __shared__ Mailbox mailboxes[2];
      __shared__ float received[2][32];
      if (threadIdx.x < 2) mailboxes[threadIdx.x].open(sizeof received[0]);
      __syncwarp();
      cluster_arrive();
      cluster_wait();
      for (int turn = 0, i = 32 * blockIdx.x + threadIdx.x; turn < 9; ++turn, i += 64) {
        Mailbox& mailbox = mailboxes[turn % 2];
        if (turn >= 2 && threadIdx.x == 0) mailbox.reopen(sizeof received[0]);
        mailbox.send(1 - cluster_rank(), received[turn % 2] + threadIdx.x, in[i]);
        mailbox.wait(turn / 2);
        out[i] = received[turn % 2][threadIdx.x];
        __syncwarp();
      }
    }"""
    values = rng.random((9, 2, 32), np.float32)
    out = run_kernel("cluster", source, values, (values.shape, "float32"), grid=2, oldest=90)
    assert (out == values[:, ::-1]).all()


def test_vectors_by_mailbox(run_kernel, rng):
    source = """
    __global__ void __cluster_dims__(2, 1, 1) test(const float* in, float* out) {
      __shared__ Mailbox mailbox;
      __shared__ Array<float, 8> received[32];
      if (threadIdx.x == 0) mailbox.open(sizeof received);
      __syncwarp();
      cluster_arrive();
      cluster_wait();
      const int first = 8 * (32 * blockIdx.x + threadIdx.x);
      Array<float, 8> own;
      for (int i = 0; i < 8; ++i) own[i] = in[first + i];
      mailbox.send(1 - cluster_rank(), received[threadIdx.x].values, own);
      mailbox.wait();
      for (int i = 0; i < 8; ++i) out[first + i] = received[threadIdx.x][i];
    }"""
    values = rng.random((2, 256), np.float32)
    out = run_kernel("cluster", source, values, ((2, 256), "float32"), grid=2, oldest=90)
    assert (out == values[::-1]).all()
