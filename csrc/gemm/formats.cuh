// A weight format says how weights are stored, and how they reach the tensor cores. Each has a twin
// in vllm_mpk/ir. Beside the constants of WeightFormat, it has two types:
//
//     Stage           the layout of a ring stage, and how the loader finds and copies its weights
//     BFragments<Op>  a lane's weights in a stage: it reads them, and then multiplies by them
//
// The formats of this file are rows of weights, whose two types are in stage.cuh. The others are in
// int4.cuh, machete.cuh, fp4.cuh and packed.cuh. A format of rows also has:
//
//     Vector              eight neighbouring weights of a weight row, as they are stored
//     widen(vector)       those weights in 16 bits, without their scales and ptx::kFp8Shrinkage
//     kScales             the number of scales that a ring stage holds beside its weights
//     place_of(i)         where a stage's scale i is in the tensor of scales
//     read(scales, ...)   the scales of a lane's two columns of an MMA tile
#pragma once

#include "gemm/shapes.cuh"
#include "ptx/fp8.cuh"

namespace mpk {

// A format changes those of these that it needs.
struct WeightFormat {
  // Its BFragments read the stage as they multiply, so it is released only then.
  static constexpr bool kReadsLate = false;
  // Its MMAs are in float16, whatever the model's dtype is.
  static constexpr bool kNeedsFloat16 = false;
  // A lane's weights have the MMA's own order of k, and not that of fragments.cuh.
  static constexpr bool kHasMmaOrder = false;
  // In the kernel for 8 rows, its weights are the MMA's A operand (see tile_runs.cuh).
  static constexpr bool kTransposes = false;
  // It gives a vector's two MMAs a chain each, and finds the second's sums by MmaOperands::second.
  static constexpr bool kStacksOperands = false;
  // It needs the sums of the activations, over so many equal parts of WARP_K.
  static constexpr int kSummedGroups = 0;
};

// Each MMA tile of the accumulators is then transposed: a lane has one n and two m.
template <class Format>
constexpr bool kIsTransposed = kLaneRows == 1 && Format::kTransposes;

template <class Format>
struct RowStage;
template <class Op, class Format>
struct RowFragments;

template <class Format>
struct RowFormat : WeightFormat {
  using Stage = RowStage<Format>;
  template <class Op>
  using BFragments = RowFragments<Op, Format>;
};

// The weights have the model's dtype.
struct Plain : RowFormat<Plain> {
  using Vector = uint4;
  static constexpr int kScales = 0;

  static __device__ uint4 widen(Vector weights) { return weights; }
};

// The weights are e4m3. One instruction widens two of them to float16, where bfloat16 takes three.
template <class Format>
struct Fp8 : RowFormat<Format> {
  using Vector = uint2;
  static constexpr int kScales = 2 * MMA_N;
  static constexpr bool kNeedsFloat16 = true;
  static constexpr bool kStacksOperands = true;

  static __device__ uint4 widen(Vector weights) {
    const uint2 first = ptx::fp8_to_shrunk_pairs(weights.x);
    const uint2 second = ptx::fp8_to_shrunk_pairs(weights.y);
    return {first.x, first.y, second.x, second.y};
  }
};

// A scale is at this row and column of its tensor.
struct ScalePlace {
  u32 row;
  u32 column;
};

// Each output has a scale. A stage holds one for each of its weight rows.
struct Fp8Rows : Fp8<Fp8Rows> {
  static __device__ ScalePlace place_of(u32 i, Corner first, Corner last) {
    return {min(first.output + i, last.output), 0};
  }

  static __device__ float2 read(const float* scales, u32 tile, u32 /*warp*/, u32 lane) {
    return *reinterpret_cast<const float2*>(scales + tile * MMA_N + lane % 4 * 2);
  }
};

// Each block of 128 outputs and 128 inputs has a scale. A warp's part of an MMA tile lies within
// one block, so a stage holds a scale for each MMA tile and warp.
struct Fp8Blocks : Fp8<Fp8Blocks> {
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
