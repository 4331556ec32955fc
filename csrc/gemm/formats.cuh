// A weight format says how many bytes a weight has, how it is widened to the model's dtype, and
// which scales multiply it. Each has a twin of the same name in vllm_mpk/ir/formats.py.
//
//     Vector              eight neighbouring weights of a weight row, as they are stored
//     widen(vector)       those weights in the model's dtype, over kGain * kScaleGain
//     kGain               a power of two that multiplies the activations
//     kScaleGain          a power of two that multiplies the scales
//     kScales             the number of scales that a ring stage holds beside its weights
//     place_of(i)         where a stage's scale i is in the tensor of scales
//     read(scales, ...)   the scales of a lane's two columns of an MMA tile
#pragma once

#include "gemm/shapes.cuh"

namespace mpk {

// The weights have the model's dtype.
struct Plain {
  using Vector = uint4;
  static constexpr int kScales = 0;
  static constexpr float kGain = 1;

  static __device__ uint4 widen(Vector weights) { return weights; }
};

// The weights are e4m3, which either 16-bit dtype holds exactly.
//
// Hopper converts e4m3 only to float16. For bfloat16 the fields are moved instead:
//
//     the byte, with its sign extended    s s s s s s s s s e e e e m m m
//     shifted left by 4, and masked       s 0 0 0 0 e e e e m m m 0 0 0 0
//
// That leaves the exponent's bias at 7 in place of 127, for subnormals too. The gains make up the
// 2^120, and cost nothing for each weight. They share it, so that activations from 2^-60 to 2^60
// neither overflow nor vanish from the fp32 sums.
struct Fp8 {
  using Vector = uint2;
  static constexpr int kScales = 2 * MMA_N;
  static constexpr float kGain = kFloat16 ? 1 : 0x1p64f;
  static constexpr float kScaleGain = kFloat16 ? 1 : 0x1p56f;

  static __device__ uint4 widen(Vector weights) {
    return {widen_pair<0>(weights.x), widen_pair<2>(weights.x), widen_pair<0>(weights.y),
            widen_pair<2>(weights.y)};
  }

 private:
  template <int kFirstByte>
  static __device__ u32 widen_pair(u32 bytes) {
    if constexpr (kFloat16) return ptx::fp8_to_float16_pair(bytes >> 8 * kFirstByte);
    return (ptx::sign_extend_bytes<kFirstByte>(bytes) << 4) & 0x87f087f0;
  }
};

// A scale is at this row and column of its tensor.
struct ScalePlace {
  u32 row;
  u32 column;
};

// Each output has a scale. A stage holds one for each of its weight rows.
struct Fp8Rows : Fp8 {
  static __device__ ScalePlace place_of(u32 i, Corner first, Corner last) {
    return {min(first.output + i, last.output), 0};
  }

  static __device__ float2 read(const float* scales, u32 tile, u32 /*warp*/, u32 lane) {
    return *reinterpret_cast<const float2*>(scales + tile * MMA_N + lane % 4 * 2);
  }
};

// Each block of 128 outputs and 128 inputs has a scale. A warp's part of an MMA tile lies within
// one block, so a stage holds a scale for each MMA tile and warp.
struct Fp8Blocks : Fp8 {
  static constexpr u32 kBlock = 128;
  static_assert(WARP_K == kBlock && kBlock % MMA_N == 0);

  static __device__ ScalePlace place_of(u32 i, Corner first, Corner last) {
    const u32 output = first.output + i / kWorkerWarps * MMA_N;
    const u32 k = first.k + i % kWorkerWarps * WARP_K;
    return {min(output, last.output) / kBlock, min(k, last.k) / kBlock};
  }

  static __device__ float2 read(const float* scales, u32 tile, u32 warp, u32 /*lane*/) {
    const float scale = scales[tile * kWorkerWarps + warp];
    return {scale, scale};
  }
};

}  // namespace mpk
