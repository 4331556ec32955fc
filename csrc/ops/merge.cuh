// Merge is flash-decoding's reduction. It weighs the partial result of each split of attention by
// its log-sum-exp, and sums them in split order (see attention/splits.cuh). A single split has
// weight 1, so it comes through bit for bit.
//
// A warp takes a head, and the tile's parts take the rows round-robin.
#pragma once

#include "attention/splits.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Merge : Body {
  static constexpr int kPerLane = Op::kHeadSize / 32;
  static constexpr int kSplitsAtOnce =
      64 / (kPerLane > 4 ? kPerLane : 4);  // They share a trip to L2.
  static_assert(Op::kMaxSplits <= 32, "a lane holds each split's weight");

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    const u32 head = tile.begin + worker.warp;
    const u32 lane = worker.lane;
    worker.await_inputs();
    if (head >= tile.end) return;
    for (u32 row = tile.part; row < worker.rows(); row += tile.parts) {
      const u32 splits = Splits<Op>(worker.shared.rows[row].past).count;
      const float* partials =
          worker.operand<float>(Op::partials, row) + head * Op::kMaxSplits * kPartialWidth<Op>;

      // Lane i loads the log-sum-exp of split i.
      const float lse = lane < splits
                            ? ptx::load(partials + lane * kPartialWidth<Op> + Op::kHeadSize)
                            : ptx::minus_infinity();
      float merged[kPerLane] = {};
#pragma unroll 1
      for (u32 first = 0; first < splits; first += kSplitsAtOnce) {
        // Load the splits' outputs.
        const float* from = partials + first * kPartialWidth<Op> + lane;
        float outputs[kSplitsAtOnce][kPerLane] = {};
#pragma unroll
        for (int i = 0; i < kSplitsAtOnce; ++i) {
#pragma unroll
          for (int j = 0; j < kPerLane; ++j) {
            if (first + i < splits)
              outputs[i][j] = ptx::load(from + i * kPartialWidth<Op> + 32 * j);
          }
        }

        // Take the softmax of the log-sum-exps, while those loads are in flight.
        const float share = ptx::exp2(lse - ptx::warp_max(lse));
        const float weight = __fdividef(share, ptx::warp_sum(share));

        // Add each output by its weight.
#pragma unroll
        for (int i = 0; i < kSplitsAtOnce; ++i) {
          const float split_weight = __shfl_sync(kAllLanes, weight, first + i);
#pragma unroll
          for (int j = 0; j < kPerLane; ++j)
            merged[j] = fmaf(split_weight, outputs[i][j], merged[j]);
        }
      }
      Half* output = worker.operand(Op::output, row) + head * Op::kHeadSize;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j)
        worker.write(output + lane + 32 * j, ptx::narrow(merged[j]));
    }
  }
};

}  // namespace mpk
