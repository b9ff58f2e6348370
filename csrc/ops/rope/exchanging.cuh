// The kernel for aligned heads with any count of pairs. A thread holds the same vector of four
// heads of a token, in the order of their columns, and finds each element's partner in shared
// memory. The four share the set-up and the angles, which are loaded one by one.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include "cuda/part_sums.cuh"
#include "ops/rope/steps.cuh"

namespace tvm_kernels::cuda {

/// A team has a thread for each vector of a head. For a norm across heads, a block has all teams of
/// one token.
struct ExchangingStream {
  int first_block;
  int teams, teams_per_block;
  Divisor teams_per_token;
  int norm_vectors, sum_lanes;
  float inverse_width;
  int64_t x_step, target_step;  ///< Bytes from one of a thread's heads to the next.
  int64_t x_ahead;
};

struct ExchangingPlan {
  static constexpr int kHeads = 4;  ///< Per thread.
  static constexpr int kMaxThreads = 384;

  ExchangingStream streams[RopeParams::kMaxStreams];
  Divisor head_vectors;
  int prefetching_blocks;
  int tokens_ahead;  ///< As `rows_ahead` of a RowPlan.

  /// A thread's room: the heads of each of its columns, and a gap that spreads threads over the
  /// banks. A norm's PartSums come there first. Their totals follow the rooms of all threads.
  static constexpr int thread_bytes(int elements) {
    return (elements + 2) * kHeads * sizeof(float);
  }
};

template <class Access>
class ExchangingPart {
 public:
  TK_DEVICE ExchangingPart(const RopeParams& p, const ExchangingPlan& plan, int index)
      : p_(p), stream_(p.streams[index]), plan_(plan.streams[index]) {
    team_ = plan.head_vectors.divide(threadIdx.x);
    vector_ = threadIdx.x - team_ * plan.head_vectors.value;
    const int team = (blockIdx.x - plan_.first_block) * plan_.teams_per_block + team_;
    const int token = plan_.teams_per_token.divide(team);
    const bool is_live = team_ < plan_.teams_per_block && team < plan_.teams;
    first_head_ = is_live ? team - token * plan_.teams_per_token.value : stream_.heads;
    at_ = p.tokens.locate_compact(token);
    x_ = access.address(stream_.x.head(at_, first_head_), column());
  }

  /// What this thread reads of the token that is `ahead`, at `offset` bytes.
  TK_DEVICE void prefetch(int ahead, int64_t offset) const {
    each_head([&](int h) { prefetch_l2(x(h).data + offset); });
    if (first_head_ > 0 || column() >= stream_.pairs || p_.positions) return;
    CompactIndex at = at_;
    at.at[0] += ahead;
    prefetch_l2(p_.cos[at].address(column())), prefetch_l2(p_.sin[at].address(column()));
  }

  TK_DEVICE void run(int tokens_ahead) {
    Array<Raw, kHeads> raw;
#pragma unroll
    for (int h = 0; h < kHeads; ++h) raw[h] = access.fetch(x(h), 0, holds(h));
    const bool appends = stream_.target != HeadStream::kArray;
    const int64_t position = holds(0) && p_.positions ? read_index(p_.positions[at_], 0) : 0;
    const int64_t slot = holds(0) && appends ? read_index(p_.slots[at_], 0) : 0;
    if (tokens_ahead > 0 && at_.at[0] + tokens_ahead < uint32(p_.tokens.extent[0]))
      prefetch(tokens_ahead, plan_.x_ahead);
    const bool is_lost = p_.is_lost(stream_, position);
    const int rotating = holds(0) && !is_lost ? 2 * stream_.pairs - column() : 0;

    Heads v = map(raw, [&](const Raw& bits) { return access.widen(bits, stream_.x.dtype); });
    if (stream_.norm_weight) normalize_heads(v);
    // Any earlier, the angles would spill registers.
    const ColumnAngles angles = load_angles(position, rotating);
    if (stream_.pairs > 0) v = rotate(v, angles, rotating);
    if (__builtin_expect(is_lost, 0)) fill(v, NAN);

    if (appends && !p_.has_slot(slot)) return;
    const Row first = appends ? p_.cache_row(stream_, slot, head(0)) : p_.out.head(at_, head(0));
    const auto target = [&](int h) {
      return Row{first.data + h * plan_.target_step, first.step, first.dtype};
    };
    if (!stream_.is_converted)
      return each_head([&](int h) { access.store(target(h), column(), v[h]); });
    each_head([&](int h) {
      store(p_, stream_, head(h), Array<Floats, 1>{{v[h]}},
            [&](int, auto put) { put(access, target(h), column()); });
    });
  }

 private:
  static constexpr int kSize = Access::kSize, kHeads = ExchangingPlan::kHeads;
  using Floats = typename Access::Floats;
  using Heads = Array<Floats, kHeads>;
  using Column = Array<float, kHeads>;
  struct ColumnAngles {
    Floats cos, sin;
  };

  TK_DEVICE int column() const { return vector_ * kSize; }
  TK_DEVICE int head(int h) const { return first_head_ + h * plan_.teams_per_token.value; }
  TK_DEVICE bool holds(int h) const { return head(h) < stream_.heads; }
  TK_DEVICE Row x(int h) const { return {x_ + h * plan_.x_step, 0, stream_.x.dtype}; }
  template <class F>
  TK_DEVICE void each_head(F f) const {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (holds(h)) f(h);
    }
  }
  TK_DEVICE static Column* room(int thread) {
    extern __shared__ Column shared_columns[];
    return shared_columns + thread * (kSize + 1);
  }

  // The columns from this thread's element i to the one that it rotates with.
  TK_DEVICE int to_partner(int i) const {
    const int pairs = stream_.pairs;
    return p_.interleaved ? 1 - i % 2 * 2 : i < pairs - column() ? pairs : -pairs;
  }

  // Of the first `rotating` elements.
  TK_DEVICE ColumnAngles load_angles(int64_t position, int rotating) const {
    ColumnAngles angles{};
    if (rotating <= 0) return angles;
    const RopeParams::Angles rows = p_.angles(at_, 0, position);
    const auto load_as = [&]<class T>(Tag<T>) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const int first = column() + i + min(to_partner(i), 0);
        const unsigned pair = min(first >> p_.interleaved, stream_.pairs - 1);
        angles.cos[i] = cast<float>(load<1>(reinterpret_cast<const T*>(rows.cos.data) + pair)[0]);
        angles.sin[i] = cast<float>(load<1>(reinterpret_cast<const T*>(rows.sin.data) + pair)[0]);
      }
    };
    const DType dtype = rows.cos.dtype;
    with_float_type(dtype == DType::kFloat32 ? dtype : access.dtype_of(stream_.x), load_as);
    return angles;
  }

  TK_DEVICE void normalize_heads(Heads& v) const {
    float* parts = reinterpret_cast<float*>(room(0));
    float* sums = reinterpret_cast<float*>(room(blockDim.x));
    const Column squares = map(v, [](const Floats& values) { return sum_of_squares(values); });
    const int count = plan_.norm_vectors, teams = plan_.teams_per_block;
    const bool is_across = stream_.norm_heads > 1;
    const int head_vectors = is_across ? int(p_.tokens.width) / kSize : 0;
    const auto vector = [&](int h) { return head(h) * head_vectors + vector_; };
    if (is_across) {
      each_head([&](int h) {
        PartSums<kSize>(parts, count).set(vector(h), Array<float, 1>{{squares[h]}});
      });
    } else if (holds(0)) {
      PartSums<kSize>(parts, count, team_ * kHeads).set(vector_, squares, 1);
    }
    const auto weight_of = [&](int h) {
      return access.load(stream_.weights_of(head(h)), column());
    };
    Floats weight = holds(0) ? weight_of(0) : Floats{};
    sum_rows<kSize>(parts, count, is_across ? 1 : teams * kHeads, plan_.sum_lanes, sums);

    const Column totals =
        is_across ? filled<Column>(sums[0]) : reinterpret_cast<Column*>(sums)[team_];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h > 0 && stream_.weight_head_stride != 0 && holds(h)) weight = weight_of(h);
      const float inv_rms = inverse_rms(totals[h], plan_.inverse_width, p_.eps);
      using Vector = Array<Floats, 1>;
      v[h] = normalize(p_, access, Vector{{v[h]}}, inv_rms, Vector{{weight}}, stream_.x.dtype)[0];
    }
  }

  TK_DEVICE Heads rotate(const Heads& v, const ColumnAngles& angles, int rotating) const {
    Column* own = room(threadIdx.x);
    Array<Column, kSize> columns = swap_axes(v);
#pragma unroll
    for (int i = 0; i < kSize; ++i) own[i] = columns[i];
    __syncthreads();
    const auto rotate_with = [&](auto round) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const int distance = to_partner(i), other = i < rotating ? i + distance : 0;
        const Column partner = own[other + (other >> std::countr_zero(unsigned(kSize)))];
        const float sin = distance > 0 ? -angles.sin[i] : angles.sin[i];
        const Column rotated = round(columns[i] * angles.cos[i]) + round(partner * sin);
        if (i < rotating) columns[i] = rotated;
      }
    };
    if (p_.stepwise) {
      rotate_with([&](const Column& c) { return Mixed::round(c, access.dtype_of(stream_.x)); });
    } else {
      rotate_with([](const Column& c) { return c; });
    }
    return swap_axes(columns);
  }

  const RopeParams& p_;
  const HeadStream& stream_;
  const ExchangingStream& plan_;
  const Access access{};
  CompactIndex at_;
  char* x_;  // At this thread's vector of its first head.
  int team_, vector_;
  int first_head_;  // Past the last, for a thread that holds none.
};

template <class Access>
__global__ void __launch_bounds__(ExchangingPlan::kMaxThreads, 2)
    exchanging_kernel(const __grid_constant__ RopeParams p,
                      const __grid_constant__ ExchangingPlan plan) {
  ExchangingPart<Access> part(p, plan, stream_of_block(p, plan.streams));
  if (blockIdx.x < plan.prefetching_blocks) part.prefetch(0, 0);
  wait_for_previous_kernel();
  release_next_kernel();
  part.run(plan.tokens_ahead);
}

}  // namespace tvm_kernels::cuda
