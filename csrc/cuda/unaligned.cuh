// The access of row_access.cuh for operators that treat every element alike, on contiguous rows of
// any alignment and width.
#pragma once

#include "cuda/row_access.cuh"

namespace tvm_kernels::cuda {

/// A vector of 8 or 16 bytes at an even address, as the aligned words within it and the half words
/// at its ends. They are joined only when it is used, so that their loads stay in flight.
class Pieces {
 public:
  Pieces() = default;

  TK_DEVICE Pieces(const char* source, int bytes, bool wanted)
      : words_{}, first_(0), last_(0), is_long_(bytes == sizeof(Raw)) {
    const uint32 address = uintptr_t(source);
    shift_ = 8 * address;
    if (!wanted) return;
    if (is_long_ && address % sizeof(Raw) == 0) {
      words_ = load<Raw::kSize>(reinterpret_cast<const uint32*>(source));
      return;
    }
    const bool is_split = address & 2;
    const auto* words = reinterpret_cast<const uint32*>(source - (address & 2));
    const auto* halves = reinterpret_cast<const uint16*>(source);
#pragma unroll
    for (int i = 0; i < Raw::kSize; ++i) {
      if (i == 0 ? !is_split : 4 * i < bytes) words_[i] = load<1>(words + i)[0];
    }
    if (is_split) first_ = load<1>(halves)[0], last_ = load<1>(halves + bytes / 2 - 1)[0];
  }

  TK_DEVICE operator Raw() const {
    const uint32 words[] = {words_[0], words_[1], is_long_ ? words_[2] : last_, words_[3], last_};
    Raw raw;
#pragma unroll
    for (int i = 0; i < Raw::kSize; ++i) raw[i] = __funnelshift_r(words[i], words[i + 1], shift_);
    raw[0] |= first_;
    return raw;
  }

 private:
  // Each load has a register of its own: a second one into the same would wait for the first.
  Raw words_;
  uint32 first_, last_;
  uint32 shift_;
  bool is_long_;
};

/// Rows with the dtypes of Aligned, which is Packed or Mixed, that are wider than a vector. Vectors
/// lie where the output is aligned, since L1 joins narrow loads but passes narrow stores on to L2.
/// One that would reach past an end of the row is moved inside, and stores only what the others
/// leave.
template <class Aligned>
struct Unaligned : Aligned {
  using Aligned::kSize;
  using typename Aligned::Floats;

  /// By how many elements the vector at `column` is past an aligned one.
  TK_DEVICE static int misalignment(const Row& row, int64_t column) {
    return uint32(uintptr_t(Aligned::address(row, column))) / element_size(row) % kSize;
  }

  TK_DEVICE static Pieces fetch(const Row& row, int64_t column, bool wanted = true) {
    return {Aligned::address(row, column), kSize * element_size(row), wanted};
  }
  TK_DEVICE static Floats load(const Row& row, int64_t column) {
    if (Aligned::can_fetch(row)) return Aligned::widen(fetch(row, column), row.dtype);
    return load_floats(reinterpret_cast<const float*>(row.data) + column);
  }

  TK_DEVICE static void store(const Row& row, int64_t column, const Floats& values) {
    const Raw raw = Aligned::narrow(values, row.dtype);
    const int head = kSize - misalignment(row, column);
    if (head == kSize) return Aligned::put(row, column, raw);
    put_elements(row, column, raw, [&](int i) { return (i < head) == (column == 0); });
  }

  /// Stores, one by one, the elements i for which `is_stored(i)` holds.
  template <class F>
  TK_DEVICE static void put_elements(const Row& row, int64_t column, const Raw& raw, F is_stored) {
    const auto store_as = [&]<class Element, int N>(const Array<Element, N>& elements) {
      auto* target = reinterpret_cast<Element*>(Aligned::address(row, column));
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (is_stored(i)) device::store(target + i, Array<Element, 1>{{elements[i]}});
      }
    };
    if constexpr (kSame<Aligned, Mixed>) {
      if (row.dtype == DType::kFloat32) return store_as(raw);
    }
    store_as(bit_cast<Array<uint16, 8>>(raw));
  }

 private:
  TK_DEVICE static int element_size(const Row& row) { return float_size(Aligned::dtype_of(row)); }

  // As aligned pairs and two single floats. A warp's vectors are so far apart that each of these
  // loads costs L1 as much as a whole one.
  TK_DEVICE static Floats load_floats(const float* source) {
    const bool is_split = uintptr_t(source) & sizeof(float);
    Array<Array<float, 2>, kSize / 2 - 1> pairs;
#pragma unroll
    for (int i = 0; i < pairs.kSize; ++i) pairs[i] = device::load<2>(source + is_split + 2 * i);
    const float single = device::load<1>(source + (is_split ? 0 : kSize - 2))[0];
    Floats values;
    values[kSize - 1] = device::load<1>(source + kSize - 1)[0];
    const auto inner = [&](int i) {
      return i < 0 || i == kSize - 2 ? single : pairs[i / 2][i % 2];
    };
#pragma unroll
    for (int i = 0; i < kSize - 1; ++i) values[i] = is_split ? inner(i - 1) : inner(i);
    return values;
  }
};

template <class Access>
constexpr bool kIsUnaligned = false;
template <class Aligned>
constexpr bool kIsUnaligned<Unaligned<Aligned>> = true;

}  // namespace tvm_kernels::cuda
