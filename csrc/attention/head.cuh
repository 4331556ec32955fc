// A Head is one token's query, key or value for one head, spread over a warp in fp32. This file
// also has what attention does to a query or key first: the QK norm and RoPE.
//
//     element   0   1  ...  31  |  32  33  ...  63  |  ...
//     lane      0   1  ...  31  |   0   1  ...  31  |
//     register       at[0]      |       at[1]       |
#pragma once

#include "runtime/role.cuh"

namespace mpk {

template <class Op>
struct Head {
  static constexpr int kSize = Op::kHeadSize;
  static constexpr int kPerLane = kSize / 32;
  // RoPE's angle i rotates elements i and i + kAngles, or if it is interleaved, 2 i and 2 i + 1.
  static constexpr int kAngles = Op::kRotaryWidth / 2;

  float at[kPerLane];

  // Elements from kCount on are 0. A sentinel stays one, so the caller can poll.
  template <int kCount = kSize, class T>
  static __device__ Head load(const T* from) {
    Head head;
    const u32 lane = ptx::lane();
    from += lane;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const bool exists = 32 * (j + 1) <= kCount || lane + 32 * j < kCount;
      const T value = exists ? ptx::load(from + 32 * j) : T{};
      if constexpr (sizeof(T) == sizeof(float))
        head.at[j] = value;
      else
        head.at[j] = widen_polled(value);
    }
    return head;
  }

  template <class T, class Narrow>
  __device__ void store(T* to, Narrow narrow) const {
    to += ptx::lane();
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) to[32 * j] = narrow(at[j]);
  }

  __device__ float dot(const Head& other) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) sum += at[j] * other.at[j];
    return ptx::warp_sum(sum);
  }

  // `cos_sin` holds kAngles cosines and then kAngles sines.
  __device__ Head with_norm_and_rope(const Head& norm, const Head& cos_sin) const {
    // Apply the RMS norm.
    Head x = *this;
    if constexpr (Op::key_norm != kAbsent) {
      const float scale = rsqrtf(x.dot(x) * (1.f / kSize) + Op::kEpsilon);
#pragma unroll
      for (int j = 0; j < kPerLane; ++j)
        x.at[j] *= scale * (Op::kNormOffset ? Op::kNormOffset + norm.at[j] : norm.at[j]);
    }

    // Apply RoPE. Partners share a lane if they are a multiple of 32 apart.
    if constexpr (Op::kIsInterleaved || kAngles % 32) {
      x = x.rotated_across_lanes(cos_sin);
    } else {
#pragma unroll
      for (int j = 0; j < kAngles / 32; ++j) {
        const int partner = j + kAngles / 32;
        const float first = x.at[j];
        const float second = x.at[partner];
        const float cosine = cos_sin.at[j];
        const float sine = cos_sin.at[partner];
        x.at[j] = fmaf(first, cosine, -__fmul_rn(second, sine));
        x.at[partner] = fmaf(second, cosine, __fmul_rn(first, sine));
      }
    }

    // Round to the model's dtype, which is how later steps will find a key in the cache.
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) x.at[j] = ptx::widen(ptx::narrow(x.at[j]));
    return x;
  }

  // This is an RMS norm without a weight.
  __device__ Head normalized_and_rounded(float epsilon) const {
    return scaled_and_rounded(rsqrtf(dot(*this) * (1.f / kSize) + epsilon));
  }

  __device__ Head scaled_and_rounded(float scale) const {
    Head x;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) x.at[j] = ptx::widen(ptx::narrow(at[j] * scale));
    return x;
  }

 private:
  // Every lane must make this call, each with an index of its own.
  __device__ float element(u32 index) const {
    float found = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const float candidate = __shfl_sync(kAllLanes, at[j], index % 32);
      if (index / 32 == j) found = candidate;
    }
    return found;
  }

  __device__ Head rotated_across_lanes(const Head& cos_sin) const {
    Head rotated = *this;
#pragma unroll
    for (int j = 0; j < ceil_div(2 * kAngles, 32); ++j) {
      const u32 index = ptx::lane() + 32 * j;
      const u32 angle = Op::kIsInterleaved ? index / 2 : index % kAngles;
      const bool is_first = Op::kIsInterleaved ? index % 2 == 0 : index < kAngles;
      const float partner = Op::kIsInterleaved ? __shfl_sync(kAllLanes, at[j], ptx::lane() ^ 1)
                                               : element(is_first ? angle + kAngles : angle);
      const float cosine = cos_sin.element(angle);
      const float sine = cos_sin.element(kAngles + angle);
      if (index < 2 * kAngles)
        rotated.at[j] = fmaf(at[j], cosine, __fmul_rn(is_first ? -partner : partner, sine));
    }
    return rotated;
  }
};

}  // namespace mpk
