// One head of a token, spread over a warp in fp32, and what attention does to it first.
#pragma once

#include "runtime/roles.cuh"

namespace mpk {

template <class Op>
struct Head {
  static constexpr int kSize = Op::kHeadSize, kPerLane = kSize / 32, kPairs = Op::kRotaryWidth / 2;

  float at[kPerLane];  // element j of a lane is element lane + 32 j of the head

  // Elements from kCount on are 0.
  template <int kCount = kSize, class T>
  static __device__ Head fetch(const T* from) {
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

  __device__ void put(Half* to) const {
    to += ptx::lane();
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) to[32 * j] = ptx::narrow(at[j]);
  }

  __device__ float dot(const Head& other) const {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) sum += at[j] * other.at[j];
    return ptx::warp_sum(sum);
  }

  // Norm and RoPE. The result is rounded, as later steps will find it in the cache.
  __device__ Head prepared(const Head& norm, const Head& cos_sin) const {
    Head x = *this;
    if constexpr (Op::query_norm != kAbsent) {
      const float scale = rsqrtf(x.dot(x) * (1.f / kSize) + Op::kEpsilon);
#pragma unroll
      for (int j = 0; j < kPerLane; ++j)
        x.at[j] *= scale * (Op::kNormOffset ? Op::kNormOffset + norm.at[j] : norm.at[j]);
    }
    if constexpr (kPairs % 32) {
      x = x.turned_across_lanes(cos_sin);
    } else {
#pragma unroll
      for (int j = 0, k = kPairs / 32; k < kPairs / 16; ++j, ++k) {
        const float first = x.at[j], second = x.at[k], cosine = cos_sin.at[j], sine = cos_sin.at[k];
        x.at[j] = fmaf(first, cosine, -__fmul_rn(second, sine));
        x.at[k] = fmaf(second, cosine, __fmul_rn(first, sine));
      }
    }
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) x.at[j] = ptx::widen(ptx::narrow(x.at[j]));
    return x;
  }

  // Every lane takes part, each with an index of its own.
  __device__ float element(u32 index) const {
    float found = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const float candidate = __shfl_sync(kAllLanes, at[j], index % 32);
      if (index / 32 == j) found = candidate;
    }
    return found;
  }

  __device__ Head turned_across_lanes(const Head& cos_sin) const {
    Head turned = *this;
#pragma unroll
    for (int j = 0; j < ceil_div(2 * kPairs, 32); ++j) {
      const u32 index = ptx::lane() + 32 * j, pair = index % kPairs;
      const bool is_first = index < kPairs;
      const float partner = element(is_first ? pair + kPairs : pair),
                  cosine = cos_sin.element(pair), sine = cos_sin.element(kPairs + pair);
      if (index < 2 * kPairs)
        turned.at[j] = fmaf(at[j], cosine, __fmul_rn(is_first ? -partner : partner, sine));
    }
    return turned;
  }
};

}  // namespace mpk
