// The kernel for large calls, and for contiguous heads of any alignment and any count of pairs. A
// block copies its heads into shared memory, where each element finds its partner. A thread has the
// same vector of several heads of a token, and takes them in turns, which share the set-up and
// mostly the angles and weights.
#pragma once

#include <tvm_kernels/device/async_copy.cuh>
#include <tvm_kernels/device/dependency.cuh>
#include <tvm_kernels/device/shared.cuh>

#include "cuda/unaligned.cuh"
#include "ops/rope/block_norms.cuh"
#include "ops/rope/column_angles.cuh"

namespace tvm_kernels::cuda {

/// A team has a thread for each vector of a head. Where the weights of a norm differ between heads,
/// as they do for a norm across heads, a block holds whole tokens, and a group is a token's teams.
/// Otherwise it is one team.
struct ExchangingStream {
  int first_block, blocks;  ///< Of each round.
  int teams, teams_per_block, turns;
  Divisor teams_per_token, group_threads;
  int groups;  ///< Of a block.
  BlockNorms norms;
  /// A thread's place in the norm's rows moves by these in each turn.
  int row_turn, vector_turn;
  int weights_offset, shared_bytes;  ///< Shared memory holds heads, norms and weights.
  bool x_is_copied;                  ///< As it is, in aligned vectors.
  bool target_is_aligned;
  int tokens_ahead;  ///< Where x is not copied, as registers hold too few bytes in flight.
  int64_t x_turn, target_turn;  ///< Bytes from one turn's head to the next.
};

struct ExchangingPlan {
  static constexpr int kMaxThreads = 256;

  ExchangingStream streams[RopeParams::kMaxStreams];
  /// The streams alternate in rounds of blocks, so that k finds the angles of q in L2.
  Divisor round_blocks;
  Divisor head_vectors;
  int prefetching_blocks;
  bool has_angle_quads;
};

/// The kernel is bound by the count of instructions as much as by memory, so common calls are
/// compiled apart.
enum class Calls {
  kAny,
  kUsual,      ///< Aligned results, and angles that all heads share, in aligned vectors of four.
  kUsualRope,  ///< The same with one stream, which goes to an array.
};

template <class Access, Calls kCalls>
class ExchangingPart {
 public:
  TK_DEVICE ExchangingPart(const RopeParams& p, const ExchangingPlan& plan, int index, int block)
      : p_(p), stream_(p.streams[index]), plan_(plan.streams[index]) {
    team_ = kept(plan.head_vectors.divide(threadIdx.x));
    column_ = kept((threadIdx.x - team_ * plan.head_vectors.value) * kSize);
    const int team = block * plan_.teams_per_block + team_;
    const int token = plan_.teams_per_token.divide(team);
    head_ = kept(team - token * plan_.teams_per_token.value);
    turns_ = plan_.turns - (head(plan_.turns - 1) >= stream_.heads);
    if (team_ >= plan_.teams_per_block || team >= plan_.teams) turns_ = 0;
    const auto find_token = [&](const auto& at) {
      x_ = Access::address(stream_.x.head(at, head_), column_);
      angles_ = p.angles(at, kUsual ? 0 : head_, 0);
      position_ = p.positions[at], token_ = at.at[0];
      if (appends()) {
        slot_or_out_ = p.slots[at].data;
      } else {
        slot_or_out_ = p.out[at].data;
      }
    };
    p.tokens.axes <= 1 ? find_token(RowIndex{{uint32(token)}, true})
                       : find_token(p.tokens.locate_compact(token));
  }

  TK_DEVICE void prefetch() const { prefetch_heads(x_), prefetch_operands(); }

  TK_DEVICE void run(bool has_angle_quads) {
    if (stream_.norm_weight) copy_weights();
    plan_.x_is_copied ? copy_heads() : gather_heads();
    commit_copies();
    // One variable for both spares two registers.
    int64_t slot_or_out = intptr_t(slot_or_out_);
    if (appends() && turns_ > 0) slot_or_out = read_index({slot_or_out_, 0, p_.slots.dtype}, 0);
    bool rotates = turns_ > 0 && column_ < 2 * stream_.pairs;
    if (p_.positions && turns_ > 0 && stream_.target != HeadStream::kValues)
      rotates &= go_to_position();
    if (!kUsual && rotates) prefetch_later_angles();
    // The angles come through L2 after a norm, which then need not wait for them.
    if (stream_.norm_weight) {
      if (rotates) prefetch_angles(angles_);
      normalize_heads();
    }
    ColumnAngles<Access, kUsual> angles(p_, stream_, column_, has_angle_quads);
    if (rotates) angles.load(angles_);
    wait_for_copies();
    if (stream_.pairs > 0 && !p_.interleaved) __syncthreads();

    Row target{reinterpret_cast<char*>(slot_or_out) + head_ * p_.out.head_stride, p_.out.step,
               p_.out.dtype};
    if (appends()) {
      if (!p_.has_slot(slot_or_out)) return;
      target = p_.cache_row(stream_, slot_or_out, head_);
    }
    target.data += column_ * uint32(target.step);
    const auto rotate_with = [&](auto partners) {
      store_heads(target, [&](int turn, uint32 own) {
        const Raw raw = read(own);
        // All lanes store together, as parts of sectors are slow to write.
        if (!rotates) return widen(raw);
        if (!kUsual && turn > 0 && has_head_angles())
          go_to_next_head(angles_), angles.load(angles_);
        return angles.rotate(widen(raw), widen(partners(raw, own)));
      });
    };
    if (stream_.pairs == 0)
      return store_heads(target, [](int, uint32 own) { return widen(read(own)); });
    if constexpr (kUsual) {
      if (p_.interleaved)
        return rotate_with([](const Raw& raw, uint32) { return neighbours(raw); });
      const auto offsets = map(partner_offsets<4>(), [](int offset) { return kept(offset); });
      rotate_with([&](const Raw&, uint32 own) { return read_runs(own, offsets); });
    } else {
      rotate_with([&](const Raw& raw, uint32 own) {
        if (p_.interleaved) return neighbours(raw);
        return stream_.pairs % 2 == 0 ? read_runs(own, partner_offsets<2>())
                                      : read_runs(own, partner_offsets<1>());
      });
    }
  }

 private:
  static constexpr int kSize = Access::kSize;
  static constexpr bool kUsual = kCalls != Calls::kAny, kMayAppend = kCalls != Calls::kUsualRope;
  using Floats = typename Access::Floats;

  // In shared memory, heads of mixed dtypes are all float32.
  static constexpr bool kIsMixed = kSame<Access, Mixed>;
  using Bits = std::conditional_t<kIsMixed, uint32, uint16>;
  TK_DEVICE static Floats widen(const Raw& raw) { return Access::widen(raw, DType::kFloat32); }
  TK_DEVICE static Raw read(uint32 address) { return load_shared<uint32, Raw::kSize>(address); }

  TK_DEVICE bool appends() const { return kMayAppend && stream_.target != HeadStream::kArray; }
  TK_DEVICE int head(int turn) const { return head_ + turn * plan_.teams_per_token.value; }
  TK_DEVICE static uint32 shared_base() {
    extern __shared__ Raw shared_vectors[];
    return shared_address(shared_vectors);
  }
  TK_DEVICE uint32 place(int turn) const { return first_place_ + turn * place_turn_; }

  // `f(turn, own)`, with the address of that turn's vector in shared memory.
  template <class F>
  TK_DEVICE void each_turn(F f) const {
#pragma unroll 1
    for (int turn = 0; turn < turns_; ++turn) f(turn, place(turn));
  }

  TK_DEVICE void prefetch_heads(const char* source) const {
    each_turn([&](int, uint32) { prefetch_l2(source), source += plan_.x_turn; });
  }
  TK_DEVICE void prefetch_operands() const {
    if (turns_ == 0 || head_ > 0) return;
    if (column_ == 0 && appends()) prefetch_l2(slot_or_out_);
    if (column_ == 0 && p_.positions) prefetch_l2(position_.data);
    if (!p_.positions) prefetch_angles(angles_);
  }
  TK_DEVICE void prefetch_ahead(int tokens) const {
    if (token_ + tokens >= int(p_.tokens.extent[0])) return;
    prefetch_heads(x_ + tokens * stream_.x.stride[0]);
    if (appends() && (head_ | column_) == 0)
      prefetch_l2(slot_or_out_ + tokens * p_.slots.stride[0]);
  }

  TK_DEVICE void copy_heads() const {
    const char* source = x_;
    each_turn([&](int, uint32 own) { copy_async<16>(own, source), source += plan_.x_turn; });
  }

  TK_DEVICE void gather_heads() const {
    prefetch_operands();
    if (kIsMixed && stream_.x.dtype == DType::kFloat32) return gather_floats();
    Row x{x_, 0, stream_.x.dtype};
    Array<Pieces, 4> pieces;
#pragma unroll 1
    for (int first = 0; first < turns_; first += pieces.kSize) {
#pragma unroll
      for (int i = 0; i < pieces.kSize; ++i, x.data += plan_.x_turn)
        pieces[i] = Unaligned<Access>::fetch(x, 0, first + i < turns_);
#pragma unroll
      for (int i = 0; i < pieces.kSize; ++i) {
        if (first + i >= turns_) break;
        Raw raw = pieces[i];
        if constexpr (kIsMixed) raw = bit_cast<Raw>(Mixed::widen(raw, x.dtype));
        store_shared(place(first + i), raw);
      }
    }
    prefetch_ahead(plan_.tokens_ahead);
  }

  // A team's threads copy neighbouring elements, so each needs those of the others.
  TK_DEVICE void gather_floats() const {
    const int back = (column_ - column_ / kSize) * sizeof(float);
    const int gap = int(p_.tokens.width) / kSize * sizeof(float);
    const char* source = x_ - back;
    each_turn([&](int, uint32 own) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) copy_async<4>(own - back + i * gap, source + i * gap);
      source += plan_.x_turn;
    });
    commit_copies(), wait_for_copies();
    __syncthreads();
  }

  // Returns false for a token that is lost, whose heads become NaN.
  TK_DEVICE bool go_to_position() {
    const int64_t position = read_index(position_, 0);
    angles_.cos.data += position * p_.cos_position_stride;
    angles_.sin.data += position * p_.sin_position_stride;
    if (__builtin_expect(!p_.is_lost(stream_, position), 1)) return true;
    wait_for_copies();
    const Raw lost = Access::narrow(filled<Floats>(NAN), DType::kFloat32);
    each_turn([&](int, uint32 own) { store_shared(own, lost); });
    return false;
  }

  TK_DEVICE bool has_head_angles() const { return p_.cos.head_stride | p_.sin.head_stride; }
  TK_DEVICE void go_to_next_head(RopeParams::Angles& rows) const {
    rows.cos.data += plan_.teams_per_token.value * p_.cos.head_stride;
    rows.sin.data += plan_.teams_per_token.value * p_.sin.head_stride;
  }
  TK_DEVICE void prefetch_angles(const RopeParams::Angles& rows) const {
    if (column_ >= stream_.pairs) return;
    const int offset = column_ * int(p_.cos.step);
    prefetch_l2(rows.cos.data + offset), prefetch_l2(rows.sin.data + offset);
  }
  TK_DEVICE void prefetch_later_angles() const {
    if (!has_head_angles()) return;
    RopeParams::Angles rows = angles_;
    each_turn([&](int, uint32) { prefetch_angles(rows), go_to_next_head(rows); });
  }

  // A turn's weights take one Raw, or two. This is the place of number k in shared memory.
  TK_DEVICE uint32 weight_place(int turn, int vectors, int k) const {
    const int threads = plan_.group_threads.value;
    const int thread = threadIdx.x - plan_.group_threads.divide(threadIdx.x) * threads;
    return shared_base() + plan_.weights_offset +
           ((turn * vectors + k) * threads + thread) * sizeof(Raw);
  }

  // The groups share this work. Copies of 8 bytes pass through L1, and larger ones would all meet
  // on a few lines of L2.
  TK_DEVICE void copy_weights() const {
    const Row& weights = stream_.norm_weight;
    const int group = plan_.group_threads.divide(threadIdx.x), bytes = kSize * weights.step;
    const int turns = stream_.weight_head_stride == 0
                          ? 1
                          : plan_.turns - (head(plan_.turns - 1) >= stream_.heads);
#pragma unroll 1
    for (int turn = group; group < plan_.groups && turn < turns; turn += plan_.groups) {
      const char* source =
          weights.data + head(turn) * stream_.weight_head_stride + column_ * int(weights.step);
      const int vectors = ceil_div<int>(bytes, sizeof(Raw));
#pragma unroll
      for (int i = 0; i < kSize * sizeof(float); i += 8) {
        if (i < bytes)
          copy_async<8>(weight_place(turn, vectors, i / sizeof(Raw)) + i % sizeof(Raw), source + i);
      }
    }
  }

  TK_DEVICE void normalize_heads() const {
    wait_for_copies();
    const int group = plan_.group_threads.divide(threadIdx.x);
    const bool is_across = plan_.row_turn == 0;
    const int row = is_across ? group : team_;
    const int vector =
        is_across ? threadIdx.x - group * plan_.group_threads.value : column_ / kSize;
    each_turn([&](int turn, uint32 own) {
      plan_.norms.set(shared_base(), row + turn * plan_.row_turn, vector + turn * plan_.vector_turn,
                      sum_of_squares(widen(read(own))));
    });
    plan_.norms.reduce<kSize>(shared_base(), p_.eps);

    const auto normalize_with = [&](auto weight) {
      each_turn([&](int turn, uint32 own) {
        const Floats own_weight = weight(turn);
        const float inv_rms = plan_.norms.get(shared_base(), row + turn * plan_.row_turn);
        Floats v = weigh(p_, Access{}, widen(read(own)), inv_rms, own_weight, stream_.x.dtype);
        if constexpr (kIsMixed) v = Mixed::round(v, stream_.x.dtype);
        store_shared(own, Access::narrow(v, DType::kFloat32));
      });
    };
    const DType dtype = stream_.norm_weight.dtype;
    const auto narrow = [&](int turn) {
      return Access::widen(read(weight_place(turn, 1, 0)), dtype);
    };
    const auto wide = [&](int turn) {
      Array<Raw, kSize / 4> quads;
#pragma unroll
      for (int k = 0; k < quads.kSize; ++k) quads[k] = read(weight_place(turn, quads.kSize, k));
      return bit_cast<Floats>(quads);
    };
    if (stream_.weight_head_stride == 0) {
      const Floats common = dtype == DType::kFloat32 ? wide(0) : narrow(0);
      return normalize_with([&](int) { return common; });
    }
    dtype == DType::kFloat32 ? normalize_with(wide) : normalize_with(narrow);
  }

  TK_DEVICE static Raw neighbours(const Raw& raw) {
    if constexpr (kIsMixed) return {{raw[1], raw[0], raw[3], raw[2]}};
    return map(raw, [](uint32 pair) { return __funnelshift_r(pair, pair, 16); });
  }

  // Bytes from a vector to the partners of each of its runs of kRun elements.
  template <int kRun>
  TK_DEVICE auto partner_offsets() const {
    Array<int, kSize / kRun> offsets;
#pragma unroll
    for (int i = 0; i < offsets.kSize; ++i) {
      const int distance = column_ + i * kRun < stream_.pairs ? stream_.pairs : -stream_.pairs;
      offsets[i] = (i * kRun + distance) * sizeof(Bits);
    }
    return offsets;
  }
  template <int kRuns>
  TK_DEVICE static Raw read_runs(uint32 own, const Array<int, kRuns>& offsets) {
    return bit_cast<Raw>(
        map(offsets, [&](int offset) { return load_shared<Bits, kSize / kRuns>(own + offset); }));
  }

  // Stores `result(turn, own)` of each turn.
  template <class F>
  TK_DEVICE void store_heads(Row target, F result) const {
    const auto store_with = [&](auto put) {
      each_turn([&](int turn, uint32 own) {
        put(turn, result(turn, own));
        target.data += plan_.target_turn;
      });
    };
    if (!kMayAppend || (kUsual && !stream_.is_converted))
      return store_with([&](int, const Floats& v) { Access::store(target, 0, v); });
    const Cache4d& cache = p_.cache_of(stream_);
    float factor = reciprocal_of(cache.scale);
    store_with([&](int turn, const Floats& v) {
      if (kUsual || stream_.is_converted) {
        if (cache.scales) factor = reciprocal_of(cache.scale_of(head(turn)));
        return store_converted(p_, stream_, Access{}, target, 0, v, factor);
      }
      if (plan_.target_is_aligned) return Access::store(target, 0, v);
      Unaligned<Access>::put_elements(target, 0, Access::narrow(v, target.dtype),
                                      [](int) { return true; });
    });
  }

  const RopeParams& p_;
  const HeadStream& stream_;
  const ExchangingStream& plan_;
  const uint32 first_place_ = shared_base() + threadIdx.x * sizeof(Raw);
  const uint32 place_turn_ = blockDim.x * sizeof(Raw);
  uint32 team_, column_, head_;
  int token_;  // On the first axis.
  int turns_;  // 0 for a thread that holds no head.
  char* x_;    // At this thread's vector of its first head.
  RopeParams::Angles angles_;
  Row position_;
  char* slot_or_out_;  // The token's.
};

template <class Access, Calls kCalls>
__global__ void __launch_bounds__(ExchangingPlan::kMaxThreads, kCalls == Calls::kAny ? 3 : 4)
    exchanging_kernel(const __grid_constant__ RopeParams p,
                      const __grid_constant__ ExchangingPlan plan) {
  int index = 0, block = blockIdx.x;
  if constexpr (kCalls != Calls::kUsualRope) {
    const int round = plan.round_blocks.divide(block);
    block -= round * plan.round_blocks.value;
    index = stream_of_block(p, plan.streams, block);
    block += round * plan.streams[index].blocks - plan.streams[index].first_block;
  }
  ExchangingPart<Access, kCalls> part(p, plan, index, block);
  if (blockIdx.x < plan.prefetching_blocks) part.prefetch();
  wait_for_previous_kernel();
  release_next_kernel();
  part.run(plan.has_angle_quads);
}

}  // namespace tvm_kernels::cuda
