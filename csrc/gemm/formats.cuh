// A weight format says how many bytes a weight has, how it is widened to 16 bits, and
// which scales multiply it. Each has a twin of the same name in vllm_mpk/ir/formats.py.
//
//     Vector              eight neighbouring weights of a weight row, as they are stored
//     widen(vector)       those weights in 16 bits, without their scales
//     kNeedsFloat16       whether they are then float16, whatever the model's dtype is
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
  static constexpr bool kNeedsFloat16 = false;

  static __device__ uint4 widen(Vector weights) { return weights; }
};

// The weights are e4m3. One instruction widens two of them to float16, where bfloat16 takes three.
struct Fp8 {
  using Vector = uint2;
  static constexpr int kScales = 2 * MMA_N;
  static constexpr bool kNeedsFloat16 = true;

  static __device__ uint4 widen(Vector weights) {
    const uint2 first = ptx::fp8_to_float16_pairs(weights.x);
    const uint2 second = ptx::fp8_to_float16_pairs(weights.y);
    return {first.x, first.y, second.x, second.y};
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
