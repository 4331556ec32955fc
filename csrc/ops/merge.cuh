// Joins the splits of attention, in split order. A warp takes a head, and rows are dealt in turn
// to the tile's parts. A single split has weight 1, so it comes through bit for bit.
#pragma once

#include "ops/splits.cuh"
#include "runtime/dispatcher.cuh"

namespace mpk {

template <class Op>
struct Merge : Body {
  static constexpr int kPerLane = Op::kHeadSize / 32;
  static constexpr int kAtOnce = kPerLane > 4 ? 8 : 16;  // splits fetched in one trip to L2
  static_assert(Op::kMaxSplits <= 32, "a lane holds each split's weight");

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    const u32 head = tile.begin + worker.warp, lane = worker.lane;
    worker.await_inputs();
    if (head >= tile.end) return;
    for (u32 row = tile.part; row < worker.rows(); row += tile.parts) {
      const u32 splits = Splits<Op>(worker.shared.rows[row].past).count;
      const float* partials =
          worker.operand<float>(Op::partials, row) + head * Op::kMaxSplits * kPartialWidth<Op>;

      const float log_sum = lane < splits
                                ? ptx::load(partials + lane * kPartialWidth<Op> + Op::kHeadSize)
                                : ptx::minus_infinity();
      float merged[kPerLane] = {};
#pragma unroll 1
      for (u32 first = 0; first < splits; first += kAtOnce) {
        const float* from = partials + first * kPartialWidth<Op> + lane;
        float outputs[kAtOnce][kPerLane] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
#pragma unroll
          for (int j = 0; j < kPerLane; ++j)
            if (first + i < splits)
              outputs[i][j] = ptx::load(from + i * kPartialWidth<Op> + 32 * j);

        const float share = ptx::exp2(log_sum - ptx::warp_max(log_sum));
        const float weight = __fdividef(share, ptx::warp_sum(share));
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const float split_weight = __shfl_sync(kAllLanes, weight, first + i);
#pragma unroll
          for (int j = 0; j < kPerLane; ++j)
            merged[j] = fmaf(split_weight, outputs[i][j], merged[j]);
        }
      }
      Half* output = worker.operand(Op::output, row) + head * Op::kHeadSize;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) ptx::store(output + lane + 32 * j, ptx::narrow(merged[j]));
    }
  }
};

}  // namespace mpk
