// What both sampling tasks do with logits: order them, walk a slice, and add the engine's noise.
#pragma once

#include "ptx/math.cuh"

namespace mpk {

// A rank orders by value, and equal values by lower token first, so no two ranks are equal.
// A logit is a Half, which makes its rank 36 bits wide.
constexpr int kTokenBits = 20;
constexpr u32 kTokenMask = (1u << kTokenBits) - 1;

__device__ inline u32 ordered_bits(float value) {
  const u32 bits = __float_as_uint(value + 0.f);  // -0 equals 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Both kinds of Half are a sign and a magnitude, so their bits are in the same order.
__device__ inline u32 ordered_half(Half bits) {
  return ordered_bits(__uint_as_float(u32{bits} << 16)) >> 16;
}

__device__ inline u64 make_rank(u32 order, u32 token) {
  return u64{order} << kTokenBits | (kTokenMask - token);
}
__device__ inline u32 token_of(u64 rank) {
  return kTokenMask - (static_cast<u32>(rank) & kTokenMask);
}

__device__ inline float logit_of(u64 rank) {
  const u32 order = rank >> kTokenBits;
  return ptx::widen(order >> 15 ? order ^ 0x8000 : ~order);
}

// The lowest rank of a logit that is at least `value`.
__device__ inline u64 rank_floor(float value) {
  const u64 bits = ordered_bits(value);
  return (kFloat16 ? ordered_half(ptx::round_up_to_float16(value))
                   : (bits >> 31 ? bits + 0xffff : bits) >> 16)
         << kTokenBits;
}

// Gumbel noise from a murmur3 hash of the seed, position and token, as vLLM draws it.
struct Noise {
  u32 state;
  float temperature;

  __device__ Noise(const Sampling& sampling, u32 position)
      : state(mix(mix(mix(0, sampling.seed), sampling.seed >> 32), position)),
        temperature(sampling.temperature) {}

  __device__ u64 perturb(u64 rank) const {
    u32 hash = mix(state, token_of(rank)) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85ebca6b;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35;
    hash ^= hash >> 16;
    const float uniform = fmaf(hash >> 16, 0x1p-16f, ((hash & 0xffff) + 0.5f) * 0x1p-32f);
    const float gumbel = -logf(-log1pf(-fminf(uniform, 1 - 0x1p-24f)));
    return make_rank(ordered_bits(__fdividef(logit_of(rank), temperature) + gumbel),
                     token_of(rank));
  }

  static __device__ u32 mix(u32 state, u32 word) {
    const auto rotate = [](u32 bits, int by) { return __funnelshift_l(bits, bits, by); };
    return rotate(state ^ rotate(word * 0xcc9e2d51, 15) * 0x1b873593, 13) * 5 + 0xe6546b64;
  }
};

// A warp visits the rank of each real token of a slice. Rows are padded, so whole loads are safe.
template <class Op, class Visit>
__device__ void for_each_rank(const Half* logits, u32 slice, u32 lane, Visit visit) {
  constexpr u32 kStride = 32 * 8,
                kLoads = Op::kSpan > 5 * kStride ? 5 : ceil_div(Op::kSpan, kStride);
  const u32 end = min((slice + 1) * Op::kSpan, Op::kVocabulary);
#pragma unroll 1
  for (u32 first = slice * Op::kSpan + 8 * lane; first < end; first += kLoads * kStride) {
    uint4 loaded[kLoads] = {};
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i)
      if (first + i * kStride < end)
        loaded[i] = ptx::load(reinterpret_cast<const uint4*>(logits + first) + 32 * i);
    // The loads move down a register each time, so that the visitor is not unrolled with them.
#pragma unroll 1
    for (u32 token = first; token < min(end, first + kLoads * kStride); token += kStride) {
      const u32 pairs[4] = {loaded[0].x, loaded[0].y, loaded[0].z, loaded[0].w};
#pragma unroll
      for (u32 i = 0; i + 1 < kLoads; ++i) loaded[i] = loaded[i + 1];
#pragma unroll
      for (u32 i = 0; i < 8; ++i)
        if (Op::kVocabulary % 8 == 0 || token + i < end)
          visit(make_rank(ordered_half(pairs[i / 2] >> i % 2 * 16), token + i));
    }
  }
}

__device__ inline u64 warp_best(u64 rank) {
#pragma unroll
  for (int step = 16; step; step /= 2) rank = max(rank, __shfl_xor_sync(kAllLanes, rank, step));
  return rank;
}

// Whether noise decides among only those tokens that top-k, top-p and min-p leave.
__device__ inline bool is_filtered(const Sampling& sampling) {
  return sampling.temperature > 0 && (sampling.top_k || sampling.top_p < 1 || sampling.min_p > 0);
}

}  // namespace mpk
