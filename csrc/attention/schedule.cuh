// Shares out a batch's keys on the device, from the lengths as they are when the kernel runs.
//
// The tiles of all sequences lie on one line, which is cut into equal shares. Each share has a
// worker for every KV head, and a worker's piece is what its share holds of one sequence. For batch
// invariance a sequence is cut by its own length, as piece_tree.cuh has it. A few short sequences
// are not cut at all.
#pragma once

#include <tvm_kernels/device/dependency.cuh>

#include <bit>

#include "attention/few_lengths.cuh"
#include "attention/piece_tree.cuh"

namespace tvm_kernels::cuda {

enum class Cut {
  kByShare,
  kByLength,  ///< Of each sequence.
  kNever,     ///< Each share is one whole sequence.
};

struct SchedulePlan {
  /// In tiles: the time that a ring takes to start a sequence.
  static constexpr int kRingGap = 4;

  Divisor shares;
  int least_share;  ///< In tiles.
  int tile_log2;    ///< Of the tokens in a tile.
  int gap;          ///< Tiles between sequences on the line, for the time that starting one takes.
  int gapless;      ///< The tiles from which a sequence has no gap.
  int least_piece;  ///< In tiles, where cuts are by length.
  int solo_tiles;   ///< A sequence of no more is left to one ring of a team.
  Cut cut;
  bool merges;   ///< Whether any sequence can be cut at all.
  bool guesses;  ///< Whether FewLengths are likely to describe the batch.

  /// For at most `shares`.
  static SchedulePlan of(const AttentionParams& p, int shares, int tile_tokens, int team_log2) {
    // Sequences of a tile or two are not worth a second launch.
    const bool is_tiny = p.capacity <= 2 * tile_tokens, by_length = p.batch_invariant || is_tiny;
    constexpr int kLeastShareTokens = 32;  // Fewer would cost more to merge than to read.
    const int least_share = ceil_div(kLeastShareTokens, tile_tokens);
    // Invariant teams cannot shrink for a batch of short sequences. Longer ones than this would
    // keep a small batch waiting for their one ring.
    constexpr int kSoloTokens = 128;
    const int least_piece = p.layout.least_piece << team_log2;
    const int64_t most_tiles = int64_t(p.batch) * std::max(ceil_div(p.capacity, tile_tokens), 1);
    const int most_shares =
        std::min<int64_t>(ceil_div<int64_t>(most_tiles, least_share), p.layout.max_shares);
    return {.shares = Divisor::of(std::clamp(shares, 1, most_shares)),
            .least_share = least_share,
            .tile_log2 = std::countr_zero(unsigned(tile_tokens)),
            .gap = is_tiny ? 0 : kRingGap << team_log2,
            .gapless = by_length ? least_piece / tile_tokens : INT32_MAX,
            .least_piece = least_piece / tile_tokens,
            .solo_tiles = p.batch_invariant ? kSoloTokens / tile_tokens : 0,
            .cut = by_length ? Cut::kByLength : Cut::kByShare,
            .merges = !by_length || p.capacity > least_piece,
            .guesses = FewLengths::suit(p)};
  }

  /// For tiles of 64 keys, two of which take about as long as a piece's queries and results. Long
  /// sequences need no gap, nor do so few that they cannot crowd a share. It would only keep the
  /// shares from ending where sequences do.
  void narrow_gaps(const AttentionParams& p) {
    gap = std::min(gap, 8 * p.batch > shares.value ? 2 : 0), gapless = std::min(gapless, 16);
  }

  /// An empty sequence counts as a tile too, so that some worker writes its zeros.
  TK_DEVICE int tiles_of(const Sequence& s) const {
    return max(((s.end - 1) >> tile_log2) + 1 - (s.first >> tile_log2), 1);
  }

  /// What a sequence takes of the line. Whole pieces have no gap, or shares of equally many would
  /// not end where pieces do.
  TK_DEVICE int span_of(int tiles) const {
    const int own_gap = tiles <= solo_tiles ? kRingGap : gap;
    return tiles + (tiles < gapless) * own_gap;
  }

  /// In tiles, for a sequence that is cut by its length.
  TK_DEVICE int piece_size(const ScratchLayout& layout, int tiles) const {
    return max(layout.piece_tokens(tiles << tile_log2, layout.piece_limit) >> tile_log2,
               least_piece);
  }
};

struct Piece {
  Sequence sequence;
  int first;       ///< The sequence's first key to read.
  int begin, end;  ///< Positions, in whole tiles.
  int slot;        ///< For its partial result, or -1 if it is the whole sequence.
  /// With cuts by length, the worker's run up to this piece. `slot` is then the run's first.
  PieceRun run;
  bool is_solo;  ///< For one ring, whatever the size of its team.

  /// Keeps one of 2^count_log2 equal parts of the tiles. It may be empty.
  TK_DEVICE void narrow(int index, int count_log2, int tile_tokens) {
    const int size = ((uint32(end - begin) / tile_tokens - 1 >> count_log2) + 1) * tile_tokens;
    begin += index * size;
    end = min(end, begin + size);
  }
};

/// A part in merging the pieces of a sequence.
struct MergeJob {
  int sequence, place;
  int pieces;      ///< Below 2, there is nothing to do.
  int first_slot;  ///< Piece i > 0 is in `next_slot + i - 1`.
  int next_slot;
  int part, parts;
  PieceRuns runs;  ///< In place of the slots, with cuts by length.
};

/// The pieces of one share, for a whole warp. A share past the last has none.
class Schedule {
 public:
  TK_DEVICE Schedule(const AttentionParams& p, const SchedulePlan& plan, int share)
      : p_(p), plan_(plan), share_(min(share, plan.shares.value)) {}

  /// Finds where the share begins. All of a block comes here, and lends `sums`: an int of shared
  /// memory per thread. If that is null, each warp searches alone.
  TK_DEVICE void find(int* sums) {
    index_ = base_ = cursor_ = size_ = 0;
    if (plan_.cut == Cut::kNever) {
      index_ = share_, limit_ = 1;
    } else if (p_.batch == 1) {
      cut_line(span_of(sequence(0)));
    } else {
      find_first_sequence(sums);
    }
  }

  /// The same in one round.
  TK_DEVICE void find(const FewLengths& lengths) {
    if (plan_.cut == Cut::kNever) return void((index_ = share_, limit_ = 1));
    Array<int, FewLengths::kPerLane> ends;
    int own = 0;
#pragma unroll
    for (int k = 0; k < ends.kSize; ++k) {
      const int i = ends.kSize * lane_index() + k;
      ends[k] = own += i < p_.batch ? span_of(plain_sequence(i, lengths.own[k])) : 0;
    }
    cut_line(__reduce_add_sync(kAllLanes, own));
    ends += sum_through_lane(own) - own;
    int passed = 0, base = 0;
#pragma unroll
    for (int k = 0; k < ends.kSize; ++k) {
      if (ends[k] <= cursor_) ++passed, base = ends[k];
    }
    index_ = __reduce_add_sync(kAllLanes, passed), base_ = __reduce_max_sync(kAllLanes, base);
  }

  /// In place of `find`, and of a kernel's dependency wait. The search takes microseconds, so it
  /// runs before the wait, on a guess of the lengths that is checked after it. `prepare(piece)` may
  /// prefetch for the guess. Returns whether `piece` is the first, or else `next` must find that.
  template <class Prepare>
  TK_DEVICE bool start(Piece& piece, int* sums, Prepare prepare) {
    FewLengths guessed;
    bool is_found = false;
    if (plan_.guesses) {
      guessed = FewLengths::of(p_, [&](int i) { return int(guess(p_.seq_lens.address(i))); });
      find(guessed);
      is_found = next(piece, [&](int i) { return plain_sequence(i, guessed.at(i)); });
      if (is_found) prepare(piece);
    }
    wait_for_previous_kernel();
    release_next_kernel();
    if (__builtin_expect(plan_.guesses && guessed.hold(p_), 1)) return is_found;
    find(sums);
    return false;
  }

  TK_DEVICE bool next(Piece& piece) {
    return next(piece, [&](int i) { return sequence(i); });
  }

  /// The shares that continue a sequence divide the merging of it. Call this in place of `next`.
  template <Cut kCut>
  TK_DEVICE MergeJob merge_job() const {
    const int begin = cursor_ - base_;
    if (index_ >= p_.batch || begin == 0) return {};
    const Sequence s = sequence(index_);
    const int tiles = plan_.tiles_of(s), rest = tiles - begin;
    if (rest <= 0) return {};
    const int part = ceil_div(begin, size_) - 1, opener = share_ - part - 1;
    const int parts = part + ceil_div(rest, size_);
    if (kCut == Cut::kByShare)
      return {index_, s.place, parts + 1, plan_.shares.value + opener, opener + 1, part, parts};
    const PieceRuns all = runs(tiles);
    if (all.share_of(all.pieces - 1) == opener) return {};
    return {.sequence = index_,
            .place = s.place,
            .pieces = all.pieces,
            .part = part,
            .parts = parts,
            .runs = all};
  }

 private:
  // Up to this batch, a warp finds its share faster alone than with its block.
  static constexpr int kMostForWarp = 256;

  template <class SequenceAt>
  TK_DEVICE bool next(Piece& piece, SequenceAt sequence_at) {
    while (index_ < p_.batch && cursor_ < limit_) {
      const Sequence s = sequence_at(index_);
      const int tiles = plan_.tiles_of(s), origin = s.first >> plan_.tile_log2;
      int begin = cursor_ - base_, end;
      const bool found = __builtin_expect(plan_.cut == Cut::kByLength, 0)
                             ? cut_by_length(tiles, begin, end, piece)
                             : cut_by_share(tiles, begin, end, piece);
      if (end == tiles) {
        ++index_, cursor_ = base_ += plan_.span_of(tiles);
      } else {
        cursor_ = base_ + end;
      }
      if (!found) continue;
      piece.sequence = s;
      piece.is_solo = tiles <= plan_.solo_tiles;
      piece.first = p_.first_seen(s);
      piece.begin = (origin + begin) << plan_.tile_log2;
      piece.end = (origin + end) << plan_.tile_log2;
      return true;
    }
    return false;
  }

  TK_DEVICE Sequence plain_sequence(int i, int length) const {
    return p_.sequence(i, i, length, p_.drafts, 0);
  }
  TK_DEVICE Sequence plain_sequence(int i) const {
    return plain_sequence(i, read_small_index(p_.seq_lens, i, 0));
  }
  TK_DEVICE Sequence sequence(int i) const {
    return p_.has_plain_sequences() ? plain_sequence(i) : p_.sequence(i);
  }
  TK_DEVICE int span_of(const Sequence& s) const { return plan_.span_of(plan_.tiles_of(s)); }

  TK_DEVICE int count_tiles(int first, int stop) const {
    int tiles = 0;
    if (p_.has_plain_sequences()) {
#pragma unroll 4
      for (int i = first; i < stop; ++i) tiles += span_of(plain_sequence(i));
    } else {
#pragma unroll 2
      for (int i = first; i < stop; ++i) tiles += span_of(p_.sequence(i));
    }
    return tiles;
  }

  // The tiles of this lane's run of the batch. Neighbouring threads of the block share a run, so
  // that they read neighbouring lengths.
  TK_DEVICE int count_in_block(int run, int* sums) const {
    constexpr int kInFlight = 4;
    const int warps = blockDim.x * blockDim.y * blockDim.z / kWarpSize, thread = thread_index();
    const int first = thread / warps * run, stop = min(first + run, p_.batch);
    int tiles = 0;
    const auto add_up = [&](auto sequence_at) {
      TK_NO_UNROLL
      for (int i = first + thread % warps; i < stop; i += kInFlight * warps) {
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          const int own = i + k * warps;
          tiles += (own < stop) * span_of(sequence_at(min(own, stop - 1)));
        }
      }
    };
    if (p_.has_plain_sequences()) {
      add_up([&](int i) { return plain_sequence(i); });
    } else {
      add_up([&](int i) { return p_.sequence(i); });
    }
    sums[thread] = tiles;
    __syncthreads();
    tiles = 0;
    TK_NO_UNROLL
    for (int i = 0; i < warps; ++i) tiles += sums[lane_index() * warps + i];
    __syncthreads();
    return tiles;
  }

  TK_DEVICE static int sum_through_lane(int value) {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int before = __shfl_up_sync(kAllLanes, value, step);
      if (lane_index() >= step) value += before;
    }
    return value;
  }

  TK_DEVICE void cut_line(int tiles) {
    size_ = max(plan_.shares.divide(tiles + plan_.shares.value - 1), plan_.least_share);
    cursor_ = share_ * size_, limit_ = cursor_ + size_;
  }

  // A 32-way search: each lane adds up a run of sequences, and one run is searched again.
  TK_DEVICE void find_first_sequence(int* sums) {
    const int lane = lane_index();
    for (int count = p_.batch;;) {
      const int run = ceil_div(count, kWarpSize), stop = min((lane + 1) * run, count);
      const int own = __builtin_expect(sums && size_ == 0 && count > kMostForWarp, 0)
                          ? count_in_block(run, sums)
                          : count_tiles(index_ + lane * run, index_ + stop);
      const int through = sum_through_lane(own);
      if (size_ == 0) cut_line(__shfl_sync(kAllLanes, through, kWarpSize - 1));
      const int owner = __ffs(__ballot_sync(kAllLanes, base_ + through > cursor_)) - 1;
      if (owner < 0) {
        index_ = p_.batch;
        return;
      }
      base_ += __shfl_sync(kAllLanes, through - own, owner);
      index_ += owner * run;
      count = min(run, count - owner * run);
      if (run == 1) return;
    }
  }

  // A share has at most one piece that continues a sequence, and one that leaves its own
  // unfinished.
  TK_DEVICE bool cut_by_share(int tiles, int begin, int& end, Piece& piece) const {
    end = plan_.cut == Cut::kNever ? tiles : min(limit_ - base_, tiles);
    piece.slot = begin > 0 ? share_ : end < tiles ? plan_.shares.value + share_ : -1;
    piece.run = {};
    return begin < tiles;  // Else the share starts in a gap.
  }

  TK_DEVICE PieceRuns runs(int tiles) const {
    const int size = plan_.piece_size(p_.layout, tiles);
    return {base_, size_, size, ceil_div(tiles, size)};
  }

  TK_DEVICE bool cut_by_length(int tiles, int& begin, int& end, Piece& piece) const {
    const PieceRuns all = runs(tiles);
    const int index = ceil_div(begin, all.piece_tiles);
    begin = min(index * all.piece_tiles, tiles);
    end = min(begin + all.piece_tiles, tiles);
    piece.slot = tiles > all.piece_tiles ? PieceRun::first_slot(p_.layout, index_, share_) : -1;
    piece.run =
        piece.slot < 0 ? PieceRun{} : PieceRun{all.first_of(share_), index + 1, end == tiles};
    return begin < end && base_ + begin < limit_;
  }

  const AttentionParams& p_;
  const SchedulePlan& plan_;
  const int share_;
  int index_ = 0;   // The current sequence,
  int base_ = 0;    // and its first tile on the line.
  int cursor_ = 0;  // The next tile to hand out.
  int size_ = 0;    // Of a share.
  int limit_ = 0;   // The first tile of the next share.
};

}  // namespace tvm_kernels::cuda
