// What the Hopper kernel's producers and consumers share.
#pragma once

#include <tvm_kernels/device/tma.cuh>
#include <tvm_kernels/device/wgmma.cuh>

#include "attention/whole_warp.cuh"
#include "ops/prefill_attention/logits.cuh"

namespace tvm_kernels::cuda {

struct HopperPlan {
  TensorMap q;     ///< Of (channel, head, token, sequence).
  TensorMap k, v;  ///< Of (channel, token, head, page).
  Tiling tiling;
  LogitPlan logits;
  int box_keys;  ///< A box lies within one page.
};

enum class HopperKind {
  kUsual,
  kSpecial,  ///< For the logits that LogitPlan calls so.
  k8Bit,     ///< For such a cache, with or without a soft cap. One more warpgroup widens it.
};

template <class Element, HopperKind kOwnKind, int kHeadSize, int kValueSize, int kTileKeys,
          int kWarpgroups = 2>
struct HopperShape {
  using T = Element;
  static constexpr HopperKind kKind = kOwnKind;
  static constexpr bool kWidens = kKind == HopperKind::k8Bit;
  static constexpr int kConsumers = kWarpgroups, kRows = 64 * kConsumers, kKeys = kTileKeys;
  static constexpr int kThreads = (1 + kConsumers + kWidens) * kWarpgroupSize;
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32, kWidenerRegisters = 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : kWidens ? 216 : 232;
  using Queries = SharedTile<T, kRows, kHeadSize>;
  using Keys = SharedTile<T, kKeys, kHeadSize>;
  using Values = SharedTile<T, kKeys, kValueSize>;

  // Where there is room, the next work's queries arrive before this one ends.
  static constexpr int kRoom = 226 * 1024, kStages = 2, kWorkStages = 4;
  static constexpr int kQueryStages =
      2 * sizeof(Queries) + kStages * (sizeof(Keys) + sizeof(Values)) <= kRoom ? 2 : 1;

  struct Shared {
    Queries q[kQueryStages];
    Keys k[kStages];
    Values v[kStages];
    Work works[kWorkStages];
    int has_key_terms[kStages];  // Whether a mask of keys alone changes the tile.
    Pipeline<kQueryStages> queries;
    Pipeline<kStages> keys, values;
    Pipeline<kWorkStages> work;  // Every lane reads a work, and releases it.
    Barrier keys_arrived[kStages], values_arrived[kStages];  // Before they are prepared.
    Barrier wants_work;  // Claiming it no sooner than needed balances the blocks.

    TK_DEVICE void init() {
      constexpr int kWarps = 4 * kConsumers, kPreparers = kWidens ? 4 : 1;
      queries.init(1, kWarps), keys.init(kPreparers, kWarps), values.init(kPreparers, kWarps);
      work.init(1, (kWarps + 2 + kPreparers) * kWarpSize), wants_work.init(1);
      for (int i = 0; i < kStages; ++i) keys_arrived[i].init(1), values_arrived[i].init(1);
    }
    TK_DEVICE const Work& await_work(uint32 turn) const {
      work.wait(turn);
      return works[work.stage(turn)];
    }
  };
};

}  // namespace tvm_kernels::cuda
