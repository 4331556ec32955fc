// This is one warp's online softmax, as in FlashAttention, for up to eight queries that share a KV
// head. Scores are fp32, and are scaled by log2(e) so that the exponentials are base 2.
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
//
// An FP8 cache is multiplied in float16, to which one instruction widens a pair. An ldmatrix then
// gives a lane four values, and so another order of d:
//
//     of K     d = 4 (lane % 4) + 0, 1, 2, 3 of a position. The queries are read in that order too.
//     of V^T   d = 2 (lane / 4) + 0, 1 of two positions. Those are the lane's two rows of O^T.
//
// A head of 512 is wide. Its slices have 8 positions, which fill each MMA tile twice, and the
// second copy is masked. O^T takes most of the registers, so the queries stay in shared memory.
#pragma once

#include "attention/kv_cache.cuh"
#include "ptx/mma.cuh"

namespace mpk {

template <class Op>
struct OnlineSoftmax {
  static constexpr int kHeadSize = Op::kHeadSize;
  static constexpr bool kIsFp8 = KvCache<Op>::kIsFp8;
  static constexpr bool kInFloat16 = kFloat16 || kIsFp8;
  static constexpr int kScoreTiles = ceil_div(Op::kSlicePositions, MMA_M);
  static constexpr int kOutputTiles = kHeadSize / MMA_M;

  static constexpr bool kIsWide = Op::kSlicePositions < MMA_M;
  // Without setmaxnreg, only the smallest O^T leaves registers for the queries.
  static constexpr bool kHoldsQueries =
      !kIsWide && (kMovesRegisters || (kMaxQueries == 1 && kHeadSize <= 128));

  // A head's lanes agree on its running max, but each sums only its own positions.
  float running_max[2] = {ptx::minus_infinity(), ptx::minus_infinity()};
  float running_sum[2] = {};
  float output[kOutputTiles][4] = {};  // It is not divided by the sum yet.

  static __device__ u32 narrow_pair(float first, float second) {
    return kIsFp8 ? ptx::narrow_pair_to_float16(first, second) : ptx::narrow_pair(first, second);
  }

  // Shared memory holds a query in this form. The padding spreads queries over the banks.
  using StoredQuery = Half[kHeadSize + 8];

  static __device__ void store_query(const Head<Op>& query, StoredQuery& to) {
    query.store(to, [](float x) { return narrow_pair(x, 0); });
  }

  // These are the B operands of kStored queries, which repeat if they are fewer than eight.
  template <u32 kStored = MMA_N>
  class Queries {
   public:
    __device__ Queries(const StoredQuery* heads, u32 lane) : heads(heads), lane(lane) {
      if constexpr (kHoldsQueries) {
#pragma unroll
        for (int j = 0; j < kHeadSize / 32; ++j) held[j] = load(j);
      }
    }

    // The result serves two MMAs, and so covers 32 of d from 32 j on.
    __device__ uint4 operator[](int j) const { return kHoldsQueries ? held[j] : load(j); }

   private:
    const StoredQuery* heads;
    u32 lane;
    uint4 held[kHeadSize / 32];

    __device__ uint4 load(int j) const {
      if constexpr (kIsFp8) {
        const u32 head = kStored < MMA_N ? lane / 4 % kStored : lane / 4;
        const auto* from = reinterpret_cast<const uint2*>(heads[head] + 32 * j) + lane % 4;
        return {from[0].x, from[0].y, from[4].x, from[4].y};
      } else {
        return ptx::ldmatrix(heads[lane % kStored] + 32 * j + lane / 8 * 8);
      }
    }
  };

  // A lane's i-th output of a head has this d.
  static __device__ u32 d_of(int i, u32 lane) {
    return kIsFp8 ? i / 2 * 16 + lane / 4 * 2 + i % 2 : 8 * i + lane / 4;
  }

  static __device__ float to_score(float dot, float key_scale) {
    if constexpr (Op::kSoftCap != 0)
      return __fmul_rn(tanhf(dot * (key_scale * (Op::kScale / Op::kSoftCap))),
                       Op::kSoftCap * kLog2E);
    else
      return __fmul_rn(dot, key_scale * (Op::kScale * kLog2E));
  }

  // This takes in one slice. The lane's h-th query sees its i-th position if `is_visible(i, h)`,
  // and one that sees none keeps its bits. MMA tile t's position i has its byte b at `locate(t, i,
  // b)`.
  template <class Locate, class IsVisible, u32 kStored>
  __device__ void update(Locate locate, IsVisible is_visible, u32 lane,
                         const Queries<kStored>& queries, float key_scale) {
    const auto in_slice = [](u32 i) { return kIsWide ? i % Op::kSlicePositions : i; };

    // Compute S^T = K * Q^T.
    float scores[kScoreTiles][4] = {};
#pragma unroll
    for (int j = 0; j < kHeadSize / 32; ++j) {
      const uint4 query = queries[j];
#pragma unroll
      for (int t = 0; t < kScoreTiles; ++t) {
        const auto [first, second] = load_keys(locate(t, in_slice(lane % 16), lane / 16 * 16), j);
        ptx::mma<kInFloat16>(scores[t], first, query.x, query.y);
        ptx::mma<kInFloat16>(scores[t], second, query.z, query.w);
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
        const bool counts = 8 * i < Op::kSlicePositions && is_visible(8 * i + lane / 4, h);
        score(i) = counts ? to_score(score(i), key_scale) : ptx::minus_infinity();
        new_max = fmaxf(new_max, score(i));
      }
      new_max = ptx::warp_max</*kStride=*/4>(new_max);

      // Replace the scores with P = exp2(S - max). A lone row sees some of every slice.
      const float shift = kMaxQueries > 1 && new_max == ptx::minus_infinity() ? 0 : new_max;
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 2 * kScoreTiles; ++i) {
        score(i) = ptx::exp2(score(i) - shift);
        sum += score(i);
      }

      // Rescale what was summed under the old max.
      const float rescale = ptx::exp2(running_max[h] - shift);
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
      const u32 b0 = ptx::movmatrix_transpose(narrow_pair(scores[t][0], scores[t][1]));
      const u32 b1 = ptx::movmatrix_transpose(narrow_pair(scores[t][2], scores[t][3]));
      const char* values = locate(t, in_slice(lane / 16 * 8 + lane % 8),
                                  KvCache<Op>::kHeadBytes + lane / 8 % 2 * 16);
#pragma unroll
      for (int j = 0; j < kHeadSize / 32; ++j) {
        const auto [first, second] = load_values(values, j);
        ptx::mma<kInFloat16>(output[2 * j], first, b0, b1);
        ptx::mma<kInFloat16>(output[2 * j + 1], second, b0, b1);
      }
    }
  }

  // The result depends on every read that update made (see Worker::release_stage_after).
  __device__ u32 read_bits() const {
    u32 bits = 0;
#pragma unroll
    for (const auto& acc : output) bits |= __float_as_uint(acc[0]);
    return bits;
  }

 private:
  // These are the A operands of two MMAs: 16 positions, and 32 of d from 32 j on. Each lane gives
  // an address in one position.
  struct Operands {
    uint4 first;
    uint4 second;
  };

  static __device__ Operands load_keys(const char* from, int j) {
    if constexpr (kIsFp8) {
      const auto widen = [](u32 low_row, u32 high_row) -> uint4 {
        const uint2 low = ptx::fp8_to_float16_pairs(low_row);
        const uint2 high = ptx::fp8_to_float16_pairs(high_row);
        return {low.x, high.x, low.y, high.y};
      };
      const uint4 bytes = ptx::ldmatrix(from + 32 * j);
      return {widen(bytes.x, bytes.y), widen(bytes.z, bytes.w)};
    } else {
      return {ptx::ldmatrix(from + 64 * j), ptx::ldmatrix(from + 64 * j + 32)};
    }
  }

  static __device__ Operands load_values(const char* from, int j) {
    if constexpr (kIsFp8) {
      const auto widen = [](u32 early, u32 late) -> uint4 {
        // Sort the bytes by d first, and by position second.
        const uint2 first = ptx::fp8_to_float16_pairs(__byte_perm(early, 0, 0x3120));
        const uint2 second = ptx::fp8_to_float16_pairs(__byte_perm(late, 0, 0x3120));
        return {first.x, first.y, second.x, second.y};
      };
      const uint4 bytes = ptx::ldmatrix_transposed(from + 32 * j);
      return {widen(bytes.x, bytes.z), widen(bytes.y, bytes.w)};
    } else {
      return {ptx::ldmatrix_transposed(from + 64 * j),
              ptx::ldmatrix_transposed(from + 64 * j + 32)};
    }
  }
};

}  // namespace mpk
