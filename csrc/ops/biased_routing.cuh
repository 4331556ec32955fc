// BiasedRouting chooses each row's experts by their biased sigmoid scores, among the best groups.
// It keeps their logits, and sets all others to minus infinity. A warp takes a row, and lane i
// holds experts i, i + 32 and so on. Bit j of a lane's mask stands for its j-th expert.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct BiasedRouting : Body {
  static constexpr int kPerLane = ceil_div(Op::kExperts, 32);
  static constexpr u32 kGroupSize = Op::kExperts / Op::kGroups;
  using Scores = float[kPerLane];

  // The result has the lane's experts that are in these groups. Bit g stands for group g.
  static __device__ u32 experts_in(u32 groups, u32 lane) {
    u32 mask = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const u32 expert = 32 * j + lane;
      if (expert < Op::kExperts) mask |= (groups >> expert / kGroupSize & 1) << j;
    }
    return mask;
  }

  // This removes the warp's best candidate, and returns its score. Of equals, the lower one goes.
  static __device__ float pop_best(const Scores& scores, u32& candidates, u32 lane) {
    float best = ptx::minus_infinity();
#pragma unroll
    for (int j = 0; j < kPerLane; ++j)
      if (candidates >> j & 1) best = fmaxf(best, scores[j]);
    best = ptx::warp_max(best);

    // A NaN counts as the best, so that it reaches the output.
    u32 expert = kNone;
#pragma unroll
    for (int j = kPerLane - 1; j >= 0; --j)
      if (candidates >> j & 1 && !(scores[j] < best)) expert = 32 * j + lane;
    if (expert == __reduce_min_sync(kAllLanes, expert)) candidates &= ~(1u << expert / 32 % 32);
    return best;
  }

  static __device__ u32 best_groups(const Scores& scores, u32 lane) {
    // Lane g gets the score of group g, which is the sum of its best two.
    float own = 0;
#pragma unroll 1
    for (u32 group = 0; group < Op::kGroups; ++group) {
      u32 members = experts_in(1u << group, lane);
      const float first = pop_best(scores, members, lane);
      const float second = pop_best(scores, members, lane);
      if (lane == group) own = first + second;
    }

    // Count the groups that beat it.
    u32 rank = 0;
#pragma unroll 1
    for (u32 group = 0; group < Op::kGroups; ++group) {
      const float other = __shfl_sync(kAllLanes, own, group);
      rank += other > own || (other == own && group < lane);
    }
    return __ballot_sync(kAllLanes, rank < Op::kTopGroups);
  }

  static __device__ void run(Worker& worker) {
    // Spare lanes repeat the last expert, and are never candidates.
    const u32 lane = worker.lane;
    const auto expert = [&](int j) { return min(32 * j + lane, Op::kExperts - 1u); };
    Scores biases;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j)
      biases[j] = ptx::load(worker.operand<float>(Op::bias, expert(j)));
    worker.await_inputs();

    for (u32 row = worker.first_row(); row < worker.rows(); row += worker.row_stride()) {
      // Wait for the logits, and score them.
      Half logits[kPerLane];
      worker.poll([&] {
        Written written;
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
          logits[j] = ptx::load(worker.operand(Op::logits, row) + expert(j));
          written.see(logits[j]);
        }
        return written.all();
      });
      Scores scores;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j)
        scores[j] = __fdividef(1, 1 + __expf(-ptx::widen(logits[j]))) + biases[j];

      // Take the top k of the best groups' experts.
      const u32 groups = Op::kTopGroups < Op::kGroups ? best_groups(scores, lane) : ~0u;
      const u32 candidates = experts_in(groups, lane);
      u32 left = candidates;
#pragma unroll 1
      for (int i = 0; i < Op::kTopK; ++i) pop_best(scores, left, lane);

      Half* output = worker.operand(Op::output, row) + lane;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        const bool is_chosen = (candidates & ~left) >> j & 1;
        if (32 * j + lane < Op::kExperts)
          worker.write(output + 32 * j, is_chosen ? logits[j] : ptx::narrow(ptx::minus_infinity()));
      }
    }
  }
};

}  // namespace mpk
