// Contiguous 16-bit rows of any alignment and width, which reach a ResidentTeam through shared
// memory. Global memory moves in the aligned chunks that a row has, and shared memory can be read
// from any byte, which makes up the difference. No byte outside a row is touched.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>
#include <tvm_kernels/device/shared.cuh>

#include "cuda/row_access.cuh"
#include "cuda/row_team.cuh"

namespace tvm_kernels::cuda {

/// A Packed access beside a Stage. It stores to the stage's rows, and loads a weight of its own
/// dtype from memory. That is mostly aligned, so all but its last vector can be fetched. Elements
/// past the width load as zero.
template <class Aligned>
struct Staged : Aligned {
  using Aligned::kSize;
  using typename Aligned::Floats;

  int width;

  TK_DEVICE bool can_fetch(const Row& row, int column) const {
    return column < (uint32(uintptr_t(row.data)) % sizeof(Raw) == 0 ? width & -kSize : 0);
  }
  TK_DEVICE Floats load(const Row& row, int column) const {
    return load_elements(reinterpret_cast<const uint16*>(row.data) + column, width - column);
  }
  TK_DEVICE static void put(const Row& row, int column, const Raw& raw) {
    store_shared(shared_address(Aligned::address(row, column)), raw);
  }
  TK_DEVICE static void store(const Row& row, int column, const Floats& values) {
    put(row, column, Aligned::narrow(values, row.dtype));
  }

 private:
  // Out of line, as a kernel has many loads and few threads come here.
  __device__ __noinline__ static Floats load_elements(const uint16* source, int count) {
    Array<uint16, kSize> bits{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) bits[i] = device::load<1>(source + i)[0];
    }
    return Aligned::widen(bit_cast<Raw>(bits), Aligned::kDType);
  }
};

template <class Access>
constexpr bool kIsStaged = false;
template <class Aligned>
constexpr bool kIsStaged<Staged<Aligned>> = true;

/// A team has one for each half word of a chunk.
constexpr int kLeastStagingThreads = 8;

/// A Stage has a chunk to spare for its row's misalignment.
TK_INLINE int stage_bytes(int threads, int vectors) {
  return (threads * vectors + 1) * sizeof(Raw);
}

/// Room in shared memory for a block's part of one row, whose threads hold kVectors each. A copy
/// of an input is misaligned there as it is in memory. An output is aligned until it leaves.
template <int kVectors>
class Stage {
 public:
  /// A thread's half words of the chunks in which a row starts and ends.
  using Ends = Array<uint32, 2>;

  /// Of the RowPlan's stages, for the `width` columns from `first` on.
  TK_DEVICE Stage(const RowPlan& plan, int index, int first, int width)
      : first_(first), width_(width) {
    extern __shared__ Raw shared_vectors[];
    memory_ = reinterpret_cast<char*>(shared_vectors) + plan.stages_offset +
              (index * blockDim.y + threadIdx.y) * stage_bytes(blockDim.x, kVectors);
  }

  TK_DEVICE void prefetch(const Row& row) const {
    const Span from = span(row);
    each_chunk([&](int at) {
      if (at < from.bytes) prefetch_l2(from.data + at);
    });
  }

  /// Starts to copy the whole aligned chunks of `row`, with zeros after them, and to load the rest.
  TK_DEVICE Ends start_copy(const Row& row) const {
    const Span from = span(row);
    each_chunk([&](int chunk) {
      const int at = from.head + chunk;
      if (at != from.tail)
        copy_async_or_clear<kChunk>(origin(from) + at, from.data + at, at < from.tail);
    });
    Ends ends{};
    each_end(from, [&](int end, int at) {
      if (at < from.bytes) ends[end] = load<1>(reinterpret_cast<const uint16*>(from.data + at))[0];
    });
    return ends;
  }
  TK_DEVICE void finish_copy(const Row& row, const Ends& ends) const {
    const Span from = span(row);
    each_end(from, [&](int end, int at) {
      store_shared(origin(from) + at, Array<uint16, 1>{{uint16(ends[end])}});
    });
  }
  /// A vector of the copy, once all of the team's have arrived.
  TK_DEVICE Raw fetch(const Row& row, int column) const {
    return read(origin(span(row)), (column - first_) * int(row.step));
  }

  /// The row to store to in place of the output `row`.
  TK_DEVICE Row in_place_of(const Row& row) const {
    return {memory_ - first_ * int(row.step), row.step, row.dtype};
  }
  /// Copies that to `row`, once the team has stored all of it.
  TK_DEVICE void copy_to(const Row& row) const {
    const Span to = span(row);
    const uint32 start = shared_address(memory_);
    each_chunk([&](int chunk) {
      const Raw raw = read(start + to.head, chunk);
      if (to.head + chunk < to.tail)
        store(reinterpret_cast<uint32*>(to.data + to.head + chunk), raw);
    });
    const int whole = to.tail - to.head;
    TK_NO_UNROLL
    for (int i = threadIdx.x * sizeof(uint16); i < to.bytes - whole;
         i += blockDim.x * sizeof(uint16)) {
      const int at = i < to.head ? i : i + whole;
      store(reinterpret_cast<uint16*>(to.data + at), load_shared<uint16, 1>(start + at));
    }
  }

 private:
  static constexpr int kChunk = sizeof(Raw);

  struct Span {
    char* data;
    int bytes;
    int head, tail;  // Where its whole aligned chunks start and end.
  };

  TK_DEVICE Span span(const Row& row) const {
    char* data = row.data + first_ * int(row.step);
    const int bytes = width_ * int(row.step), head = -uint32(uintptr_t(data)) % kChunk;
    return {data, bytes, head, head + (max(bytes - head, 0) & -kChunk)};
  }
  TK_DEVICE uint32 origin(const Span& span) const {
    return shared_address(memory_) + uint32(uintptr_t(span.data)) % kChunk;
  }

  // `f(offset)` for this thread's chunks.
  template <class F>
  TK_DEVICE static void each_chunk(F f) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) f(int(k * blockDim.x + threadIdx.x) * kChunk);
  }

  // `f(end, offset)` for this thread's Ends.
  template <class F>
  TK_DEVICE static void each_end(const Span& span, F f) {
    const int at = threadIdx.x * sizeof(uint16);
    if (at < span.head) f(0, at);
    if (at < kChunk) f(1, span.tail + at);
  }

  // The chunk at a multiple of 8 bytes after any `start`. Narrower loads would cost more bank
  // conflicts, and wider ones more selects.
  TK_DEVICE static Raw read(uint32 start, int offset) {
    Array<Array<uint32, 2>, 3> pairs;
#pragma unroll
    for (int i = 0; i < pairs.kSize; ++i)
      pairs[i] = load_shared<uint32, 2>(start / 8 * 8 + offset + 8 * i);
    const auto words = bit_cast<Array<uint32, 6>>(pairs);
    const auto word = [&](int i) { return start & 4 ? words[i + 1] : words[i]; };
    Raw raw;
#pragma unroll
    for (int i = 0; i < Raw::kSize; ++i) raw[i] = __funnelshift_r(word(i), word(i + 1), 8 * start);
    return raw;
  }

  char* memory_;
  int first_, width_;
};

}  // namespace tvm_kernels::cuda
