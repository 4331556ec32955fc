// Each warp has an online softmax over its own slices of an item. The epilogue combines those
// through the scratch space, adds the row's own token and any sink, and writes the result.
#pragma once

#include "attention/softmax.cuh"
#include "attention/splits.cuh"

namespace mpk {

// It holds kQueries of an OnlineSoftmax's eight queries.
template <class Op, u32 kQueries>
class WarpSoftmaxes {
  static constexpr int kHeadSize = Op::kHeadSize;
  static constexpr int kPerLane = Head<Op>::kPerLane;

  // Each warp leaves this for each query:  | output: kHeadSize | max | sum | padding |
  static constexpr int kMax = kHeadSize;
  static constexpr int kSum = kHeadSize + 1;
  float softmaxes[kWorkerWarps][kQueries][kHeadSize + 4];

  // A sink is a score without a value. Like the row's own token, it belongs to the first split.
  static __device__ float load_sink(const Worker& worker, u32 head, u32 split) {
    if constexpr (Op::kHasSinks) {
      const float logit = ptx::widen(ptx::load(worker.operand(Op::sinks, head)));
      if (split == 0) return __fmul_rn(logit, kLog2E);
    }
    return ptx::minus_infinity();
  }

 public:
  // This stores the warp's softmax for the queries from `first` on. A lane has two of the eight.
  __device__ void store(const Worker& worker, const OnlineSoftmax<Op>& softmax, u32 first = 0) {
    const u32 lane = worker.lane;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const u32 query = lane % 4 * 2 + h - first;
      const bool exists = kQueries == MMA_N || query < kQueries;
      float* to = softmaxes[worker.warp][exists ? query : 0];
#pragma unroll
      for (int i = 0; i < kHeadSize / 8; ++i) {
        if (exists) to[softmax.d_of(i, lane)] = softmax.output[i / 2][i % 2 * 2 + h];
      }
      if (exists) to[kMax] = softmax.running_max[h];
      const float sum = ptx::warp_sum</*kStride=*/4>(softmax.running_sum[h]);
      if (exists) to[kSum] = sum;
    }
  }

  // Warp w finishes the w-th query, which is that of this row and head. `result` starts as the
  // value of the row's own token, and `own_score` is its score.
  __device__ void finish(Worker& worker, u32 row, u32 head, u32 split, float own_score,
                         Head<Op> result, float value_scale) const {
    Head<Op> gate;
    if constexpr (Op::kGatePitch > 0)
      gate = Head<Op>::load(worker.operand(Op::gate, row) + head * Op::kGatePitch);

    // Find the max over all of them.
    float max_score = own_score;
    const float sink = load_sink(worker, head, split);
    if constexpr (Op::kHasSinks) max_score = fmaxf(max_score, sink);
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp)
      max_score = fmaxf(max_score, softmaxes[warp][worker.warp][kMax]);

    // Rescale each to that max, sum them in a fixed order, and normalise.
    float sum = ptx::exp2(own_score - max_score);
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) result.at[j] = __fmul_rn(result.at[j], sum);
    if constexpr (Op::kHasSinks) sum += ptx::exp2(sink - max_score);
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp) {
      const float* softmax = softmaxes[warp][worker.warp];
      const float rescale = ptx::exp2(softmax[kMax] - max_score);
      sum = fmaf(rescale, softmax[kSum], sum);
#pragma unroll
      for (int j = 0; j < kPerLane; ++j)
        result.at[j] = fmaf(rescale, softmax[worker.lane + 32 * j], result.at[j]);
    }
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) result.at[j] = __fdividef(result.at[j], sum) * value_scale;

    // Apply any gate. Merge is linear, so a partial result may have it already.
    if constexpr (Op::kGatePitch > 0) {
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) result.at[j] *= sigmoid(gate.at[j]);
    }

    // Store the output, or a partial result with its log-sum-exp for Merge.
    if constexpr (Op::kMaxSplits == 1) {
      Half* output = worker.operand(Op::output, row) + head * kHeadSize + worker.lane;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) worker.write(output + 32 * j, ptx::narrow(result.at[j]));
    } else {
      float* partial = worker.operand<float>(Op::output, row) +
                       (head * Op::kMaxSplits + split) * kPartialWidth<Op>;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) worker.write(partial + worker.lane + 32 * j, result.at[j]);
      if (worker.lane == 0) worker.write(partial + kHeadSize, max_score + __log2f(sum));
    }
  }
};

}  // namespace mpk
