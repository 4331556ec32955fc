// PartialArgmax and Sample share this code, which orders logits, walks a slice of the vocabulary,
// and adds noise. Both sample by the Gumbel-max trick: the argmax of logit / temperature + Gumbel
// noise is a draw from the softmax.
#pragma once

#include "ptx/math.cuh"

namespace mpk {

// A sort key packs a value and its token so that one unsigned comparison orders them. Of equal
// values the lower token wins, so no two keys are equal.
//
//                     bit 51            35             20 19                  0
//     of a logit         |      0      |  ordered Half  | kTokenMask - token  |
//     of a score         |        ordered float         | kTokenMask - token  |
//
// A score is a logit with noise, or with its request's adjustments (see adjust.cuh).
using SortKey = u64;
constexpr int kTokenBits = 20;
constexpr u32 kTokenMask = (1u << kTokenBits) - 1;

// The results compare as unsigned integers in the order that the floats do.
__device__ inline u32 ordered_float(float value) {
  const u32 bits = __float_as_uint(value + 0.f);  // The addition turns -0 into 0.
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Both kinds of Half are a sign and a magnitude, so a float16 may be ordered as if it were a
// bfloat16.
__device__ inline u32 ordered_half(Half bits) {
  return ordered_float(__uint_as_float(u32{bits} << 16)) >> 16;
}

__device__ inline SortKey make_key(u32 ordered, u32 token) {
  return u64{ordered} << kTokenBits | (kTokenMask - token);
}

__device__ inline u32 token_of(SortKey key) {
  return kTokenMask - (static_cast<u32>(key) & kTokenMask);
}

// From here on, a Logit is a Half, or a float if the row has adjustments.
template <class Logit>
constexpr bool kIsScore = sizeof(Logit) == sizeof(float);

// The key must be one without noise.
template <class Logit>
__device__ float logit_of(SortKey key) {
  const u32 ordered = key >> kTokenBits;
  if constexpr (kIsScore<Logit>)
    return __uint_as_float(ordered >> 31 ? ordered ^ 1u << 31 : ~ordered);
  else
    return ptx::widen(ordered >> 15 ? ordered ^ 0x8000 : ~ordered);
}

// The result is the lowest key of any logit that is at least `value`.
template <class Logit>
__device__ SortKey lowest_key_from(float value) {
  if constexpr (kIsScore<Logit>) {
    return u64{ordered_float(value)} << kTokenBits;
  } else if constexpr (kFloat16) {
    return u64{ordered_half(ptx::round_up_to_float16(value))} << kTokenBits;
  } else {
    // Dropping the low 16 bits rounds a negative value up, but a positive one needs a carry.
    const u64 ordered = ordered_float(value);
    const u64 rounded_up = ordered >> 31 ? ordered + 0xffff : ordered;
    return rounded_up >> 16 << kTokenBits;
  }
}

// The noise comes from a murmur3 hash of the seed, position and token, as it does in vLLM.
struct GumbelNoise {
  u32 state;
  float temperature;

  __device__ GumbelNoise(const Sampling& sampling, u32 position)
      : state(mix(mix(mix(0, sampling.seed), sampling.seed >> 32), position)),
        temperature(sampling.temperature) {}

  __device__ float uniform(u32 token) const {
    // Finalise the hash of the four words, which are 16 bytes.
    u32 hash = mix(state, token) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85ebca6b;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35;
    hash ^= hash >> 16;

    // Turn it into a number strictly between 0 and 1.
    return fminf(fmaf(hash >> 16, 0x1p-16f, ((hash & 0xffff) + 0.5f) * 0x1p-32f), 1 - 0x1p-24f);
  }

  template <class Logit>
  __device__ SortKey perturb(SortKey key) const {
    const float gumbel = -logf(-log1pf(-uniform(token_of(key))));
    const float score = __fdividef(logit_of<Logit>(key), temperature) + gumbel;
    return make_key(ordered_float(score), token_of(key));
  }

  static __device__ u32 mix(u32 state, u32 word) {
    const auto rotate = [](u32 bits, int by) { return __funnelshift_l(bits, bits, by); };
    return rotate(state ^ rotate(word * 0xcc9e2d51, 15) * 0x1b873593, 13) * 5 + 0xe6546b64;
  }
};

// A warp visits the key of each token in a slice, which is kSpan tokens of the vocabulary. A lane
// loads vectors of 16 bytes. Rows are padded, so a whole vector is always safe to load.
template <class Op, class Logit, class Visit>
__device__ void for_each_key(const Logit* logits, u32 slice, u32 lane, Visit visit) {
  constexpr u32 kPerVector = sizeof(uint4) / sizeof(Logit);
  constexpr u32 kStride = 32 * kPerVector;
  constexpr u32 kLoads = Op::kSpan > 5 * kStride ? 5 : ceil_div(Op::kSpan, kStride);
  const u32 end = min((slice + 1) * Op::kSpan, Op::kVocabulary);
  // The lanes leave both loops together, for the reason that Worker::for_each_index gives.
#pragma unroll 1
  for (u32 warp_first = slice * Op::kSpan; warp_first < end; warp_first += kLoads * kStride) {
    const u32 first = warp_first + kPerVector * lane;
    // Load several vectors in one trip to L2.
    uint4 vectors[kLoads] = {};
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i) {
      if (first + i * kStride < end)
        vectors[i] = ptx::load(reinterpret_cast<const uint4*>(logits + first) + 32 * i);
    }

    // Visit the first vector and shift the others down, so that this loop need not be unrolled.
#pragma unroll 1
    for (u32 offset = 0; offset < min(end - warp_first, kLoads * kStride); offset += kStride) {
      const u32 token = first + offset;
      const u32 words[4] = {vectors[0].x, vectors[0].y, vectors[0].z, vectors[0].w};
#pragma unroll
      for (u32 i = 0; i + 1 < kLoads; ++i) vectors[i] = vectors[i + 1];
#pragma unroll
      for (u32 i = 0; i < kPerVector; ++i) {
        if ((Op::kVocabulary % kPerVector == 0 ? token : token + i) >= end) continue;
        if constexpr (kIsScore<Logit>)
          visit(make_key(ordered_float(__uint_as_float(words[i])), token + i));
        else
          visit(make_key(ordered_half(words[i / 2] >> i % 2 * 16), token + i));
      }
      __syncwarp();
    }
  }
}

__device__ inline SortKey warp_max_key(SortKey key) {
#pragma unroll
  for (int mask = 16; mask; mask /= 2) key = max(key, __shfl_xor_sync(kAllLanes, key, mask));
  return key;
}

// A filtered row draws only among the tokens that top-k, top-p and min-p leave.
__device__ inline bool is_filtered(const Sampling& sampling) {
  return sampling.temperature > 0 && (sampling.top_k || sampling.top_p < 1 || sampling.min_p > 0);
}

}  // namespace mpk
