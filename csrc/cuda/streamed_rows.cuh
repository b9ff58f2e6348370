// Contiguous rows of any dtype, alignment and width, which reach a RunTeam through shared memory.
// Global memory moves in aligned chunks of 16 bytes, and a shift in registers makes up the
// difference. The chunks at a row's ends are read whole, unless that would leave its array.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>

#include "cuda/row_access.cuh"
#include "cuda/run_team.cuh"

namespace tvm_kernels::cuda {

constexpr int kChunk = sizeof(Raw), kLine = 128;

/// Where byte `at` of a row lies in its buffer. A gap after each line spreads the threads' runs
/// over the banks.
TK_INLINE constexpr uint32_t padded(uint32_t at) { return at + at / kLine * kChunk; }

/// Room for a block's part of a row, with its misalignment and a chunk of zeros. An odd count of
/// chunks spreads narrow teams over the banks.
inline int buffer_bytes(int threads, int element_size) {
  return padded(threads * kRun * element_size + 2 * kChunk) | kChunk;
}

/// An array, and its buffers.
struct StreamedRows : Rows {
  int size;                 ///< Of an element.
  int is_ragged;            ///< Some row starts or ends within a chunk.
  int is_flat;              ///< The first stride leads to all rows.
  const char *first, *end;  ///< Of the array's bytes.
  int offset, pitch;        ///< In shared memory: of the first team's buffer, and to the next.

  static StreamedRows of(const Rows& rows, int size, const RowSpace& space) {
    StreamedRows streamed{rows, size};
    streamed.is_ragged = !rows.holds_vectors(size, kChunk) || space.width * size % kChunk != 0;
    streamed.first = rows.data, streamed.end = rows.address(space.width);
    streamed.is_flat = true;
    for (int axis = 0; axis < space.axes; ++axis) {
      if (axis > 0)
        streamed.is_flat &= rows.stride[axis] == space.extent[axis - 1] * rows.stride[axis - 1];
      const int64_t reach = (space.extent[axis] - 1) * rows.stride[axis];
      (reach < 0 ? streamed.first : streamed.end) += reach;
    }
    return streamed;
  }

  TK_DEVICE Row at(const RowSpace& space, uint32 row) const {
    if (__builtin_expect(is_flat, 1)) return {data + row * stride[0], step, dtype};
    return (*this)[space.locate_compact(row)];
  }
};

/// The N + 1 words that hold N from `skew` bytes on, modulo the kSpare (2 or 4) words.
template <int N, int kSpare>
TK_DEVICE Array<uint32, N + 1> skip_words(Array<uint32, N + kSpare> words, uint32 skew) {
#pragma unroll
  for (int i = 0; i < (kSpare == 4 ? N + 2 : 0); ++i) words[i] = skew & 8 ? words[i + 2] : words[i];
  Array<uint32, N + 1> rest;
#pragma unroll
  for (int i = 0; i <= N; ++i) rest[i] = skew & 4 ? words[i + 1] : words[i];
  return rest;
}

/// N words, from `skew % 4` bytes into N + 1.
template <int N>
TK_DEVICE Array<uint32, N> skip_bytes(const Array<uint32, N + 1>& words, uint32 skew) {
  Array<uint32, N> rest;
#pragma unroll
  for (int i = 0; i < N; ++i) rest[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
  return rest;
}

/// A team's buffer for the `width` columns that its block has of a row. A copy of an input is
/// misaligned there as it is in memory. An output is aligned until it leaves.
class RowBuffer {
 public:
  TK_DEVICE RowBuffer(const StreamedRows& rows, const RowSpace& space, const RunPlace& place,
                      int width)
      : rows_(rows), space_(space), place_(place), bytes_(width * rows.size) {
    extern __shared__ Raw shared_vectors[];
    memory_ = shared_address(shared_vectors) + rows.offset + place.team * rows.pitch;
  }

  TK_DEVICE void prefetch(int index) const {
    if (place_.lane * kLine < bytes_) prefetch_l2(locate(index) + place_.lane * kLine);
  }

  TK_DEVICE uint32 skew(int index) const { return uintptr_t(locate(index)) % kChunk; }

  /// Returns the row's skew.
  TK_DEVICE uint32 start_copy(int index) const {
    const char* row = locate(index);
    const int skew = uintptr_t(row) % kChunk, end = skew + bytes_;
    const char* origin = row - skew;
    int first = 0, stop = whole_chunks(end);
    if (rows_.is_ragged && (origin < rows_.first || origin + stop > rows_.end)) {
      first = whole_chunks(skew), stop = max(end & -kChunk, first);
      each_end(min(first, end) - skew, stop - skew, sizeof(uint16), [&](int at) {
        store_shared(byte(skew + at), load<1>(reinterpret_cast<const uint16*>(row + at)));
      });
    }
    each_chunk(origin, first, stop,
               [&](uint32 target, const char* source) { copy_async<kChunk>(target, source); });
    return skew;
  }

  /// Once this thread's copies are here: makes all after the row zero, if the buffer began so.
  TK_DEVICE void clear_end(uint32 skew, const Divisor& threads) const {
    if (!rows_.is_ragged) return;
    const int end = skew + bytes_, last = uint32(end - 1) / kChunk;
    if (last - threads.divide(last) * threads.value != place_.lane) return;
    const uint32 line = byte(last * kChunk) - last * kChunk;
    if (end & 2) store_shared(line + end, Array<uint16, 1>{});
    if (-end & 4) store_shared(line + ((end + 3) & -4), Array<uint32, 1>{});
    if (-end & 8) store_shared(line + ((end + 7) & -8), Array<uint32, 2>{});
    store_shared(byte((last + 1) * kChunk), Raw{});
  }

  /// This thread's run of the copy, once the team's have all arrived.
  TK_DEVICE Run read(uint32 skew) const {
    if (rows_.size == sizeof(float)) return bit_cast<Run>(read_words<kRun>(skew));
    const auto words = read_words<kRun / 2>(skew);
    if (rows_.dtype == DType::kFloat16) return cast<float>(bit_cast<Array<float16, kRun>>(words));
    return cast<float>(bit_cast<Array<bfloat16, kRun>>(words));
  }

  /// This thread's run, in a buffer that has no skew.
  template <class Words>
  TK_DEVICE Words get() const {
    return bit_cast<Words>(load_shared<uint32, sizeof(Words) / 4>(run<Words>()));
  }
  template <class Words>
  TK_DEVICE void put(const Words& words) const {
    const auto chunks = bit_cast<Array<Raw, sizeof(Words) / kChunk>>(words);
    store_shared(run<Words>(), bit_cast<Array<uint32, sizeof(Words) / 4>>(words));
    // A gap repeats the chunk after it, so that `copy_to` can read across it.
    if (rows_.is_ragged && place_.lane * sizeof(Words) % kLine == 0 && place_.lane > 0)
      store_shared(run<Words>() - kChunk, chunks[0]);
  }

  /// Copies the buffer to its row, once the team has put all of it.
  TK_DEVICE void copy_to(int index) const {
    char* row = locate(index);
    if (!rows_.is_ragged) {
      return each_chunk(row, 0, bytes_, [&](uint32 source, char* target) {
        store(reinterpret_cast<uint32*>(target), load_shared<uint32, 4>(source));
      });
    }
    const int head = min(int(-uintptr_t(row) % kChunk), bytes_), whole = (bytes_ - head) & -kChunk;
    // Narrower loads would cost more bank conflicts, and wider ones more selects.
    each_chunk(row + head, 0, whole, [&](uint32 source, char* target) {
      Array<Array<uint32, 2>, 3> pairs;
#pragma unroll
      for (int i = 0; i < 3; ++i) pairs[i] = load_shared<uint32, 2>(source + (head & 8) + 8 * i);
      store(reinterpret_cast<uint32*>(target),
            skip_bytes<4>(skip_words<4, 2>(bit_cast<Array<uint32, 6>>(pairs), head), head));
    });
    const auto copy_ends = [&]<class Unit>(Tag<Unit>) {
      each_end(head, head + whole, sizeof(Unit), [&](int at) {
        store(reinterpret_cast<Unit*>(row + at), load_shared<Unit, 1>(byte(at)));
      });
    };
    rows_.size == 1 ? copy_ends(Tag<uint8>{}) : copy_ends(Tag<uint16>{});
  }

 private:
  TK_DEVICE static int whole_chunks(int bytes) { return (bytes + kChunk - 1) & -kChunk; }
  TK_DEVICE char* locate(int index) const {
    return rows_.at(space_, index).data + place_.block_column * rows_.size;
  }
  TK_DEVICE uint32 byte(int at) const { return memory_ + padded(at); }
  template <class Words>
  TK_DEVICE uint32 run(int later = 0) const {
    return byte((place_.lane + later) * sizeof(Words));
  }

  template <int N>
  TK_DEVICE Array<uint32, N> read_words(uint32 skew) const {
    using Words = Array<uint32, N>;
    if (skew == 0) return get<Words>();
    Array<uint32, N + 4> words;
    copy(words, get<Words>());
    copy<N>(words, load_shared<uint32, 4>(run<Words>(1)));
    return skip_bytes<N>(skip_words<N, 4>(words, skew), N == kRun ? 0 : skew);
  }

  // `f(shared, global)` for this thread's chunks, among those of `origin` from `first` to `stop`.
  // A team's size is even, so four rounds of its chunks are whole lines.
  template <class Byte, class F>
  TK_DEVICE void each_chunk(Byte* origin, int first, int stop, F f) const {
    const uint32 step = place_.threads * kChunk, own = place_.lane * kChunk;
    uint32 memory = memory_;
    origin += own;
#pragma unroll 1
    for (uint32 at = own; at < stop; at += 4 * step, memory += padded(4 * step)) {
#pragma unroll
      for (int k = 0; k < 4; ++k, origin += step) {
        if (k > 0 && at + k * step >= stop) return;
        if (k > 0 || at >= first) f(memory + padded(own + k * step), origin);
      }
    }
  }

  // `f(at)` for this thread's units among the row's bytes before `head`, and from `tail` on.
  template <class F>
  TK_DEVICE void each_end(int head, int tail, int unit, F f) const {
    const int between = tail - head;
#pragma unroll 1
    for (int i = place_.lane * unit; i < max(bytes_ - between, head); i += place_.threads * unit)
      f(i < head ? i : i + between);
  }

  const StreamedRows& rows_;
  const RowSpace& space_;
  const RunPlace& place_;
  const int bytes_;
  uint32 memory_;
};

}  // namespace tvm_kernels::cuda
