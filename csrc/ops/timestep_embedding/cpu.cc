#include <numbers>

#include "cpu/row_access.h"
#include "ops/timestep_embedding/params.h"

namespace tvm_kernels::cpu {
namespace {

// Frequencies are computed a tile at a time, and each tile serves all of a thread's rows.
constexpr int kTile = 1024;

double load_timestep(const Row& t) {
  const Strided one{1};
  if (kActivations.contains(t.dtype)) return one.load(t, 0)[0];
  if (kFloat8s.contains(t.dtype)) {
    return with_quantized(t.dtype, [&](auto format) { return one.load_as(format, t, 0)[0]; });
  }
  return with_integer_or_double(
      t.dtype, [&](auto tag) { return double(read<typename decltype(tag)::Type>(t.data)); });
}

// Sine and cosine of pi * t * frequency.
TK_INLINE void sin_cos(double t, const double* frequencies, Floats& sine, Floats& cosine) {
  // Adding and subtracting 1.5 * 2^53 rounds to an even integer, and 1.5 * 2^51 to a half. The
  // second leaves the number of quarter-turns in the low bits, and at most an eighth of a turn.
  using Doubles = VectorOf<double>;
  Doubles half_turns = read<Doubles>(frequencies) * t;
  half_turns -= (half_turns + 0x1.8p53) - 0x1.8p53;
  const Doubles rounded = half_turns + 0x1.8p51;
  const Bits quarter = __builtin_convertvector(VectorOf<uint64_t>(rounded), Bits);
  const Doubles rest = (half_turns - (rounded - 0x1.8p51)) * std::numbers::pi;
  const Floats x = clamp(__builtin_convertvector(rest, Floats), 1), x2 = x * x;

  // Taylor series: the first terms left out are below 2e-9 and 2e-10.
  Floats s = splat(1.0f / 362880), c = splat(-1.0f / 3628800);
  for (float term : {-1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f})
    s = multiply_add(s, x2, splat(term));
  for (float term : {1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f})
    c = multiply_add(c, x2, splat(term));
  s *= x;

  sine = Floats(Bits((quarter & 1) != 0 ? c : s) ^ (quarter & 2) << 30);
  cosine = Floats(Bits((quarter & 1) != 0 ? s : c) ^ ((quarter + 1) & 2) << 30);
}

template <class Access>
[[gnu::flatten]] void run_rows(const TimestepParams& p, int64_t begin, int64_t end) {
  for (int64_t first = 0; first < p.half; first += kTile) {
    const int count = std::min<int64_t>(kTile, p.half - first);
    double frequencies[kTile];
    for (int i = 0; i < round_up(count, kLanes); ++i) frequencies[i] = p.frequency(first + i);
    for (int64_t row = begin; row < end; ++row) {
      const RowIndex at = p.rows.locate(row);
      const Row out = p.out[at];
      const double t = load_timestep(p.t[at]);
      each_vector(Access{}, 0, count, [&](auto access, int64_t i) {
        Floats sine, cosine;
        sin_cos(t, frequencies + i, sine, cosine);
        access.store(out, p.sin_column + first + i, sine);
        access.store(out, p.cos_column + first + i, cosine);
      });
    }
  }
  if (p.rows.width % 2 == 0) return;
  for (int64_t row = begin; row < end; ++row) {
    Strided{1}.store(p.out[p.rows.locate(row)], 2 * p.half, Floats{});
  }
}

}  // namespace

template <>
void run<kIsa>(const TimestepParams& p) {
  with_access(are_contiguous(p.out), p.out.dtype, [&]<class Access>(Access) {
    parallel_for(p.cpu_work(),
                 [&](int64_t begin, int64_t end) { run_rows<Access>(p, begin, end); });
  });
}

}  // namespace tvm_kernels::cpu
