// Route chooses each row's experts in a wide step, where that is too much for every dispatcher to
// repeat. A warp takes a row, and lane i has experts i, i + 32 and so on.
#pragma once

#include "moe/routes.cuh"
#include "moe/routing.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Route : Body {
  static constexpr int kPerLane = ceil_div(Op::kExperts, 32);

  static __device__ void route(const Worker& worker, u32 row) {
    // Spare lanes repeat the last expert, and have no key.
    const auto expert = [&](int j) { return 32 * j + worker.lane; };
    const auto clamped = [&](int j) { return min(expert(j), Op::kExperts - 1u); };
    u32 keys[kPerLane];
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const Half logit = ptx::load(worker.operand(Op::logits, row) + clamped(j));
      keys[j] = expert(j) < Op::kExperts ? ExpertKey::of(logit, expert(j)).bits : 0;
    }

    // Each place goes to the best key below the last place's.
    RouteEntry entries[kPerLane];
    u32 last = 0;
    float max_logit = 0;
#pragma unroll 1
    for (int place = 0; place < Op::kTopK; ++place) {
      u32 best = 0;
#pragma unroll
      for (u32 key : keys) best = max(best, place == 0 || key < last ? key : 0);
      last = __reduce_max_sync(kAllLanes, best);
      if (place == 0) max_logit = ExpertKey{last}.logit();
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        if (keys[j] == last) entries[j].place = place;
      }
    }

    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      entries[j].weight = routing_score<Op>(ExpertKey{keys[j]}.logit(), max_logit);
      if (Op::kRenormalized ? entries[j].is_chosen() : keys[j] > 0) sum += entries[j].weight;
    }
    const float denominator = Op::kSigmoid && !Op::kRenormalized ? 1 : ptx::warp_sum(sum);

    const bool is_live = worker.shared.rows[row].slot >= 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      entries[j].weight = __fdividef(entries[j].weight, denominator);
      if (expert(j) < Op::kExperts)
        (is_live ? entries[j] : RouteEntry{})
            .store(worker.operand<float>(Op::output, row), expert(j));
    }
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    worker.await_inputs();
#pragma unroll 1
    for (u32 row = tile.part * kWorkerWarps + worker.warp; row < worker.rows();
         row += tile.parts * kWorkerWarps) {
      route(worker, row);
      __syncwarp();
    }
  }
};

}  // namespace mpk
