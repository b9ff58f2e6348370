// The passes around a product, for the calls that one product cannot serve.
#pragma once

#include "args/choices.h"
#include "core/pass.h"
#include "cpu/runtime.h"

namespace tvm_kernels {

/// Copies x into aligned rows, in the order of a weight's inputs. An item writes 16 bytes.
struct GatherInputs {
  static constexpr const char* kName = "gather inputs";
  static constexpr int kBytes = 16;

  RowSpace rows;  ///< As wide as `to`.
  Rows from, to;
  Row order;  ///< int32. An entry that is no column of `from` gives 0.
  int64_t from_width;

  TK_INLINE int64_t items_per_row() const {
    return ceil_div<int64_t>(rows.width * to.step, kBytes);
  }
  int64_t items() const { return rows.count * items_per_row(); }
  cpu::Work cpu_work() const { return {items(), kBytes}; }

  template <class Chunks>
  TK_INLINE void run(int64_t item) const {
    const int64_t vector = take_axis(item, items_per_row());
    const RowIndex at = rows.locate(item);
    if (to.step == 1) return gather<uint8_t>(from[at], to[at], vector);
    to.step == 2 ? gather<uint16_t>(from[at], to[at], vector)
                 : gather<uint32_t>(from[at], to[at], vector);
  }

  template <class T>
  TK_INLINE void gather(const Row& source, const Row& target, int64_t vector) const {
    constexpr int kCount = kBytes / sizeof(T);
    const int64_t first = vector * kCount;
    const auto inputs = inputs_from<kCount>(first);
    Vector<T, kCount> values{};
    for (int i = 0; i < kCount; ++i) {
      const int64_t input = order ? inputs.at[i] : first + i;
      if (uint64_t(input) < uint64_t(from_width))
        values.at[i] = read_element<T>(source.address(input));
    }
    *reinterpret_cast<Vector<T, kCount>*>(target.address(first)) = values;
  }

 private:
  template <class T, int kCount>
  struct alignas(kBytes) Vector {
    T at[kCount];
  };

  template <int kCount>
  TK_INLINE Vector<int32_t, kCount> inputs_from(int64_t first) const {
    Vector<int32_t, kCount> inputs{};
    if (!order) return inputs;
    if (order.step == 4 && uintptr_t(order.data) % kBytes == 0 && first + kCount <= rows.width)
      return read_element<decltype(inputs)>(order.address(first));
    for (int i = 0; i < kCount; ++i)
      inputs.at[i] = first + i < rows.width ? read_element<int32_t>(order.address(first + i)) : -1;
    return inputs;
  }
};

/// The activation of two products that ran apart.
struct JoinProducts {
  static constexpr const char* kName = "join products";

  RowSpace rows;
  Rows gate, up, y;
  Activation activation;

  TK_INLINE int64_t chunks() const { return ceil_div<int64_t>(rows.width, Chunk::kSize); }
  int64_t items() const { return rows.count * chunks(); }
  cpu::Work cpu_work() const { return {items(), 2 * Chunk::kSize}; }

  template <class Chunks>
  TK_INLINE void run(int64_t item) const {
    const int64_t first = take_axis(item, chunks()) * Chunk::kSize;
    const RowIndex at = rows.locate(item);
    const int count = Chunk::count(first, rows.width);
    Chunks::store(from_column(y[at], first), count,
                  Chunks::gated(activation, Chunks::load(from_column(gate[at], first), count),
                                Chunks::load(from_column(up[at], first), count)));
  }
};

}  // namespace tvm_kernels
