// The kernel for every GPU, dtype and layout, within the 99 KB of shared memory that all have. A
// tile of values loads during the product with the keys, and the next keys during that with it.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>
#include <tvm_kernels/device/dependency.cuh>

#include "ops/prefill_attention/kernels.h"
#include "ops/prefill_attention/query_rows.cuh"
#include "ops/prefill_attention/warp_products.cuh"

namespace tvm_kernels::cuda {

/// Wider values take several passes over the keys.
template <class Element, int kHeadSize, int kValueSize, int kTileKeys, int kWarpRows,
          int kWarpCount>
struct PortableShape {
  using T = Element;
  static constexpr int kWarps = kWarpCount, kThreads = kWarps * kWarpSize;
  static constexpr int kM = kWarpRows / 16, kRows = kWarps * kWarpRows, kKeys = kTileKeys;
  static_assert(kRows <= kThreads && kKeys <= kThreads, "a thread finds at most one row");

  struct Shared {
    SharedTile<T, kRows, kHeadSize> q;
    SharedTile<T, kKeys, kHeadSize> k;
    SharedTile<T, kKeys, kValueSize> v;
    // Where each row of a tile comes from. Null stands for zeros.
    const char *q_rows[kRows], *k_rows[kKeys], *v_rows[kKeys];
    Work work;
  };
  static_assert(sizeof(Shared) <= 101376);
};

/// How an array's rows reach a tile.
struct RowSource {
  DType dtype;
  int64_t step;
  bool is_aligned;  ///< Its rows are contiguous, and aligned for vectors of 8 elements.

  static RowSource of(const TokenRows& rows, int size) {
    const auto bits =
        uintptr_t(rows.data) | rows.batch_stride | rows.token_stride | rows.head_stride;
    return {rows.dtype, rows.step, rows.step == size && bits % std::min(8 * size, 16) == 0};
  }
};

struct PortablePlan {
  Tiling tiling;
  RowSource q, k, v;
  bool is_special, has_aligned_out;
};

/// The 16 bytes of T from `source` on. An 8-bit value is exact in any T.
template <class T>
__device__ __noinline__ Raw convert_chunk(const char* source, RowSource from) {
  constexpr int kCount = sizeof(Raw) / sizeof(T);
  const auto gather = [&]<class E>(Tag<E>) {
    const auto at = [&](int i) { return reinterpret_cast<const E*>(source + i * from.step); };
    if (sizeof(E) == 1 && from.is_aligned) return load<kCount>(at(0));
    Array<E, kCount> elements;
#pragma unroll
    for (int i = 0; i < kCount; ++i) elements[i] = *at(i);
    return elements;
  };
  if (from.dtype == DType::kInt8) return bit_cast<Raw>(cast<T>(cast<float>(gather(Tag<int8>{}))));
  if (from.dtype == DType::kFloat8E4M3) return bit_cast<Raw>(cast<T>(gather(Tag<float8_e4m3>{})));
  return bit_cast<Raw>(gather(Tag<T>{}));
}

/// Starts filling `tile` with `width` elements of each row, and zeros after them.
template <int kThreads, class T, int kRows, int kColumns>
TK_DEVICE void fill_tile(SharedTile<T, kRows, kColumns>& tile, const char* const* rows, int width,
                         const RowSource& from, bool has_own_dtype) {
  constexpr int kCount = sizeof(Raw) / sizeof(T), kLanes = 8;
  const int first_row = threadIdx.x / kLanes, first_column = threadIdx.x % kLanes * kCount;
  if (from.is_aligned && has_own_dtype) {
#pragma unroll
    for (int i = 0; i < kRows; i += kThreads / kLanes) {
      const T* row = reinterpret_cast<const T*>(rows[first_row + i]);
#pragma unroll
      for (int j = 0; j < kColumns; j += kLanes * kCount) {
        copy_async_or_clear<16>(tile.address(first_row + i, first_column + j),
                                row + first_column + j, row && first_column + j < width);
      }
    }
  } else {
#pragma unroll 1
    for (int row = first_row; row < kRows; row += kThreads / kLanes) {
#pragma unroll 1
      for (int column = first_column; column < kColumns; column += kLanes * kCount) {
        const bool exists = rows[row] && column < width;
        store_shared(tile.address(row, column),
                     exists ? convert_chunk<T>(rows[row] + column * from.step, from) : Raw{});
      }
    }
  }
  commit_copies();
}

template <class Shape>
class PortableAttention {
 public:
  TK_DEVICE PortableAttention(const PrefillParams& p, const PortablePlan& plan,
                              typename Shape::Shared& shared)
      : p_(p), plan_(plan), shared_(shared), work_(shared.work) {}

  TK_DEVICE void run() {
    WorkQueue queue(p_, plan_.tiling);
    for (;;) {
      if (threadIdx.x < kWarpSize) {
        const Work work = queue.next();
        if (threadIdx.x == 0) shared_.work = work;
      }
      __syncthreads();
      if (work_.key_tiles == 0) return;
      if (const int row = threadIdx.x; row < Shape::kRows) {
        const RowPlace place(plan_.tiling, work_, row);
        shared_.q_rows[row] = place.token < work_.tokens ? place.in(p_.q, work_).data : nullptr;
      }
      for (int column = 0; column == 0 || column < p_.value_size; column += kValueSize)
        attend(column);
      __syncthreads();
    }
  }

 private:
  using T = typename Shape::T;
  static constexpr int kM = Shape::kM, kKeys = Shape::kKeys;
  static constexpr int kValueSize = decltype(Shape::Shared::v)::kColumns;

  TK_DEVICE void attend(int first_column) {
    const int first_row = threadIdx.x / kWarpSize * 16 * kM;
    const QueryRows<kM> rows(p_, plan_.tiling, first_row, plan_.is_special);
    typename QueryRows<kM>::Totals totals;
    Tile<kM, kValueSize / 8> sums{};

    int key = work_.first_key;
    Place next = find_key(key);
    post(shared_.k_rows, p_.k, next, 0);
    __syncthreads();
    if (first_column == 0) fill(shared_.q, shared_.q_rows, p_.head_size, plan_.q);
    fill(shared_.k, shared_.k_rows, p_.head_size, plan_.k);
#pragma unroll 1
    for (int left = work_.key_tiles; left > 0; --left, key -= kKeys) {
      post(shared_.v_rows, p_.v, next, first_column);
      next = find_key(left > 1 ? key - kKeys : work_.sequence.keys);
      wait_for_copies();
      __syncthreads();
      fill(shared_.v, shared_.v_rows, p_.value_size - first_column, plan_.v);
      Tile<kM, kKeys / 8> scores{};
      add_row_products(scores, shared_.q, first_row, shared_.k);

      post(shared_.k_rows, p_.k, next, 0);
      wait_for_copies();
      __syncthreads();
      if (left > 1) fill(shared_.k, shared_.k_rows, p_.head_size, plan_.k);
      Array<float, 2 * kM> correction;
      if (rows.weigh(scores, work_, key, totals, correction)) scale_rows(sums, correction);
      add_products(sums, scores, shared_.v);
    }
    if constexpr (!kSame<T, float>) {
      if (plan_.has_aligned_out)
        return rows.template store<T, true>(sums, work_, totals, first_column);
    }
    rows.template store<T, false>(sums, work_, totals, first_column);
  }

  struct Place {
    int page, token;  // The latter is negative for a key that is not read.
  };

  // This thread's key of the tile from `first`.
  TK_DEVICE Place find_key(int first) const {
    const PrefillSequence& s = work_.sequence;
    const int key = first + threadIdx.x;
    if (threadIdx.x >= kKeys || key < work_.first_read || key >= s.keys) return {0, -1};
    if (!p_.page_table) return {s.index, s.first_key + key};
    const int entry = p_.page_size.divide(key);
    return {p_.page_of(s.index, entry), key - entry * p_.page_size.value};
  }

  TK_DEVICE void post(const char** rows, const TokenRows& array, Place at, int column) const {
    if (threadIdx.x >= kKeys) return;
    rows[threadIdx.x] =
        at.token < 0 ? nullptr : array.at(at.page, at.token, work_.kv_head).address(column);
  }

  template <class SharedTile>
  TK_DEVICE void fill(SharedTile& tile, const char* const* rows, int width,
                      const RowSource& from) const {
    fill_tile<Shape::kThreads>(tile, rows, width, from, from.dtype == p_.q.dtype);
  }

  const PrefillParams& p_;
  const PortablePlan& plan_;
  typename Shape::Shared& shared_;
  const Work& work_;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    portable_kernel(const __grid_constant__ PrefillParams p,
                    const __grid_constant__ PortablePlan plan) {
  extern __shared__ __align__(1024) char shared_tiles[];
  wait_for_previous_kernel();
  release_next_kernel();
  PortableAttention<Shape>(p, plan, *reinterpret_cast<typename Shape::Shared*>(shared_tiles)).run();
}

template <class Shape>
void launch_portable(const PrefillParams& p, const Launcher& launcher) {
  using Shared = typename Shape::Shared;
  constexpr int kSize = sizeof(typename Shape::T);
  const int key_size = p.k.dtype == p.q.dtype ? kSize : 1;
  const PortablePlan plan{Tiling::of(p, Shape::kRows, Shape::kKeys),
                          RowSource::of(p.q, kSize),
                          RowSource::of(p.k, key_size),
                          RowSource::of(p.v, key_size),
                          has_special_logits(p),
                          RowSource::of(p.out, kSize).is_aligned};
  launch_work_list(p, plan.tiling, launcher);
  // Without offsets a block has one work, and the GPU's own scheduler balances them.
  const Device& device = launcher.device();
  const int fitting = std::clamp<int>(device.shared_bytes_per_block / sizeof(Shared), 1, 2);
  const int blocks = p.q_offsets
                         ? std::min(plan.tiling.most_works, fitting * device.multiprocessors)
                         : plan.tiling.works;
  const auto variant = [&] {
    return concat("portable<", name_of(p.q.dtype), ", ", decltype(Shared::k)::kColumns, ", ",
                  decltype(Shared::v)::kColumns, ">");
  };
  launcher.launch(portable_kernel<Shape>,
                  {.blocks = blocks, .threads_x = Shape::kThreads, .shared_bytes = sizeof(Shared)},
                  variant, p, plan);
}

template <class T>
void run_portable(const PrefillParams& p, const Launcher& launcher) {
  const auto fits = [&](int head, int value) {
    return p.head_size <= head && p.value_size <= value;
  };
  if constexpr (kSame<T, float>) {
    if (fits(128, 512)) return launch_portable<PortableShape<T, 128, 128, 32, 16, 4>>(p, launcher);
    launch_portable<PortableShape<T, 512, 128, 16, 16, 1>>(p, launcher);
  } else {
    if (fits(64, 64)) return launch_portable<PortableShape<T, 64, 64, 64, 32, 4>>(p, launcher);
    if (fits(128, 128)) return launch_portable<PortableShape<T, 128, 128, 64, 32, 4>>(p, launcher);
    if (fits(192, 128)) return launch_portable<PortableShape<T, 192, 128, 64, 16, 4>>(p, launcher);
    if (fits(256, 512)) return launch_portable<PortableShape<T, 256, 256, 64, 16, 4>>(p, launcher);
    launch_portable<PortableShape<T, 512, 256, 16, 16, 4>>(p, launcher);
  }
}

}  // namespace tvm_kernels::cuda
