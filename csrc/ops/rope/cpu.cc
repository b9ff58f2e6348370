// The heads that are normalised together go through a buffer of floats, so the output may be the
// input.
#include <vector>

#include "cpu/row_sum.h"
#include "ops/rope/params.h"

namespace tvm_kernels::cpu {
namespace {

template <int kFirst>
TK_INLINE Floats every_second(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int kFirst>
TK_INLINE Floats interleave(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

Row row_of(float* values) {
  return {reinterpret_cast<char*>(values), sizeof(float), DType::kFloat32};
}

template <class Access>
TK_INLINE void normalize(const RopeParams& p, const HeadStream& stream, int head, float* values) {
  const Row row = row_of(values), weight = stream.weights_of(head);
  const DType dtype = stream.x.dtype;
  const int64_t width = stream.norm_heads * p.tokens.width;
  const auto load = [&](auto access, int64_t column) {
    return access.load_as(Float32{}, row, column);
  };
  const float inv_rms = inverse_rms(Access{}, width, p.eps, load);
  each_vector(Access{}, 0, width, [&](auto access, int64_t column) {
    Floats v = load(access, column) * inv_rms;
    if (p.norm_is_stepwise) v = access.round(v, dtype);
    access.store_as(Float32{}, row, column,
                    access.round(v * access.load_parameter(weight, column), dtype));
  });
}

template <class Access>
TK_INLINE void rotate(const RopeParams& p, const HeadStream& stream, RopeParams::Angles angles,
                      float* head) {
  const Row first = row_of(head), second = row_of(head + stream.pairs);
  each_vector(Access{}, 0, stream.pairs, [&](auto access, int64_t pair) {
    const auto turn = [&](Floats& a, Floats& b) {
      p.rotate(a, b, access.load_parameter(angles.cos, pair),
               access.load_parameter(angles.sin, pair),
               [&](Floats v) { return access.round(v, stream.x.dtype); });
    };
    if (p.interleaved) {
      // The buffer has room for whole vectors, and lanes past the pairs keep their values.
      float* at = head + 2 * pair;
      const Floats low = read<Floats>(at), high = read<Floats>(at + kLanes);
      const Floats even = every_second<0>(low, high), odd = every_second<1>(low, high);
      Floats a = even, b = odd;
      turn(a, b);
      const auto is_pair = lane_numbers() < int(stream.pairs - pair);
      a = is_pair ? a : even, b = is_pair ? b : odd;
      write(at, interleave<0>(a, b));
      write(at + kLanes, interleave<kLanes / 2>(a, b));
    } else {
      Floats a = access.load_as(Float32{}, first, pair),
             b = access.load_as(Float32{}, second, pair);
      turn(a, b);
      access.store_as(Float32{}, first, pair, a);
      access.store_as(Float32{}, second, pair, b);
    }
  });
}

template <class Access>
TK_INLINE void store(const RopeParams& p, const HeadStream& stream, const RowIndex& at,
                     int64_t slot, int head, float* values) {
  const auto each = [&](auto f) {
    each_vector(Access{}, 0, p.tokens.width, [&](auto access, int64_t column) {
      f(access, column, access.load_as(Float32{}, row_of(values), column));
    });
  };
  if (stream.target == HeadStream::kArray) {
    const Row out = p.out.head(at, head);
    return each([&](auto access, int64_t column, Floats v) { access.store(out, column, v); });
  }
  const Row row = p.cache_row(stream, slot, head);
  const float inverse = 1 / p.cache_of(stream).scale_of(head);
  with_cache_format(row.dtype, [&](auto format) {
    each([&](auto access, int64_t column, Floats v) {
      access.store_as(format, row, column, access.round(v, stream.x.dtype) * inverse);
    });
  });
}

template <class Access>
[[gnu::flatten]] void run_token(const RopeParams& p, const HeadStream& stream, const RowIndex& at,
                                float* buffer) {
  const int64_t size = p.tokens.width, slot = p.slots ? read_index(p.slots[at], 0) : 0;
  const int64_t position = p.positions ? read_index(p.positions[at], 0) : 0;
  if (stream.target != HeadStream::kArray && slot < 0) return;
  for (int first = 0; first < stream.heads; first += stream.norm_heads) {
    for (int i = 0; i < stream.norm_heads; ++i) {
      const Row x = stream.x.head(at, first + i);
      each_vector(Access{}, 0, size, [&](auto access, int64_t column) {
        write(buffer + i * size + column, access.load(x, column));
      });
    }
    if (stream.norm_weight) normalize<Access>(p, stream, first, buffer);
    for (int i = 0; i < stream.norm_heads; ++i) {
      rotate<Access>(p, stream, p.angles(at, first + i, position), buffer + i * size);
      store<Access>(p, stream, at, slot, first + i, buffer + i * size);
    }
  }
}

}  // namespace

template <>
void run<kIsa>(const RopeParams& p) {
  bool packed = are_contiguous(p.out, p.cos, p.sin);
  int64_t floats = 0;
  for (int i = 0; i < p.stream_count; ++i) {
    const HeadStream& stream = p.streams[i];
    packed = packed && are_contiguous(stream.x, stream.norm_weight) &&
             packed_reads(stream.x.dtype, stream.norm_weight);
    floats = std::max(floats, stream.norm_heads * p.tokens.width + 2 * kLanes);
  }
  with_access(packed, p.streams[0].x.dtype, [&]<class Access>(Access) {
    parallel_for(p.cpu_work(), [&](int64_t begin, int64_t end) {
      std::vector<float> buffer(floats);
      for (int64_t token = begin; token < end; ++token) {
        for (int i = 0; i < p.stream_count; ++i)
          run_token<Access>(p, p.streams[i], p.tokens.locate(token), buffer.data());
      }
    });
  });
}

}  // namespace tvm_kernels::cpu
