// This is one warp's online softmax, as in FlashAttention, for up to eight query heads that share a
// KV head. Scores are fp32, and are scaled by log2(e) so that the exponentials are base 2.
//
// Both GEMMs are transposed, which makes the heads the MMA's narrow side, N = 8:
//
//     S^T[position][head]  = K[position][d] * Q[head][d]^T
//     O^T[d][head]        += V^T[d][position] * P[head][position]^T
//
// So in each MMA tile of S^T and of O^T, a lane's four accumulators are these:
//
//                                       head 2 (lane % 4)    the next head
//                                     +--------------------+---------------+
//     position or d = lane / 4        |        [0]         |      [1]      |
//     position or d = lane / 4 + 8    |        [2]         |      [3]      |
//                                     +--------------------+---------------+
//
// The eight lanes that have the same heads are four apart.
#pragma once

#include "attention/kv_cache.cuh"
#include "ptx/mma.cuh"

namespace mpk {

template <class Op>
struct OnlineSoftmax {
  static constexpr int kHeadSize = Op::kHeadSize;
  static constexpr int kPitch = KvCache<Op>::kPitch;
  static constexpr int kScoreTiles = Op::kStagePositions / MMA_M;
  static constexpr int kOutputTiles = kHeadSize / MMA_M;

  // Each uint4 holds the B operands of two MMAs, and so covers 32 of d.
  using Queries = uint4[kHeadSize / 32];

  // A head's lanes agree on its running max, but each sums only its own positions.
  float running_max[2] = {ptx::minus_infinity(), ptx::minus_infinity()};
  float running_sum[2] = {};
  float output[kOutputTiles][4] = {};  // It is not divided by the sum yet.

  static __device__ float to_score(float dot) {
    if constexpr (Op::kSoftCap != 0)
      return __fmul_rn(tanhf(dot * (Op::kScale / Op::kSoftCap)), Op::kSoftCap * kLog2E);
    else
      return __fmul_rn(dot, Op::kScale * kLog2E);
  }

  // This takes in one ring stage, of which only the first `positions` count.
  __device__ void update(const Half* stage, u32 positions, u32 lane, const Queries& queries) {
    // Compute S^T = K * Q^T.
    float scores[kScoreTiles][4] = {};
#pragma unroll
    for (int j = 0; j < kHeadSize / 32; ++j) {
#pragma unroll
      for (int t = 0; t < kScoreTiles; ++t) {
        const Half* keys = stage + (MMA_M * t + lane % 16) * kPitch + 32 * j + lane / 16 * 8;
        ptx::mma(scores[t], ptx::ldmatrix(keys), queries[j].x, queries[j].y);
        ptx::mma(scores[t], ptx::ldmatrix(keys + MMA_K), queries[j].z, queries[j].w);
      }
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // The lane's i-th score for this head is that of position 8 i + lane / 4.
      const auto score = [&](int i) -> float& { return scores[i / 2][i % 2 * 2 + h]; };

      // Scale and mask the scores, and find the new running max.
      float new_max = running_max[h];
#pragma unroll
      for (int i = 0; i < 2 * kScoreTiles; ++i) {
        const bool is_visible = 8 * i + lane / 4 < positions;
        score(i) = is_visible ? to_score(score(i)) : ptx::minus_infinity();
        new_max = fmaxf(new_max, score(i));
      }
      new_max = ptx::warp_max</*kStride=*/4>(new_max);

      // Replace the scores with P = exp2(S - max).
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 2 * kScoreTiles; ++i) {
        score(i) = ptx::exp2(score(i) - new_max);
        sum += score(i);
      }

      // Rescale what was summed under the old max.
      const float rescale = ptx::exp2(running_max[h] - new_max);
      running_max[h] = new_max;
      running_sum[h] = fmaf(running_sum[h], rescale, sum);
#pragma unroll
      for (auto& acc : output) {
        acc[h] *= rescale;
        acc[2 + h] *= rescale;
      }
    }

    // Add V^T * P^T to O^T. A transpose turns P's accumulators into B operands.
#pragma unroll
    for (int t = 0; t < kScoreTiles; ++t) {
      const u32 b0 = ptx::movmatrix_transpose(ptx::narrow_pair(scores[t][0], scores[t][1]));
      const u32 b1 = ptx::movmatrix_transpose(ptx::narrow_pair(scores[t][2], scores[t][3]));
      const Half* values =
          stage + (MMA_K * t + lane / 16 * 8 + lane % 8) * kPitch + kHeadSize + lane / 8 % 2 * 8;
#pragma unroll
      for (int i = 0; i < kOutputTiles; ++i)
        ptx::mma(output[i], ptx::ldmatrix_transposed(values + MMA_M * i), b0, b1);
    }
  }
};

}  // namespace mpk
