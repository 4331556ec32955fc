// The 4-bit formats multiply a run of MMA tiles at a time. Their workers are bound by the number of
// instructions, where wider formats wait for memory.
//
// With 8 rows, half of an MMA's A operand would be idle. So the roles are swapped there: two tiles
// of weights are A, and the activations are B. That halves the MMAs, and gives the same sums:
//
//                                lane 4 g + t has, as elements 0 and 1 of a tile
//     more than 8 rows           row g, outputs 2 t and 2 t + 1
//     8 rows, kIsTransposed      output g, rows 2 t and 2 t + 1
#pragma once

#include "gemm/formats.cuh"

namespace mpk {

// These are the sums of one chain of MMAs, for each tile of a run.
template <class Format, int kRun>
struct TileRun {
  MmaTile c[kRun] = {};

  // This adds the j-th MMA of a vector, whose weights in tile t are b[t].
  __device__ void multiply(const uint4 (&a)[2], const uint4 (&b)[kRun], int j) {
    const auto half = [&](int t) { return j ? uint2{b[t].z, b[t].w} : uint2{b[t].x, b[t].y}; };
    if constexpr (kIsTransposed<Format>) {
      const uint2 first = half(0);
      const uint2 second = half(kRun - 1);
      ptx::mma(c[0], {first.x, second.x, first.y, second.y}, a[j].x, a[j].z);
    } else {
#pragma unroll
      for (int t = 0; t < kRun; ++t) ptx::mma(c[t], a[j], half(t).x, half(t).y);
    }
  }

  __device__ float at(int t, int i) const {
    return kIsTransposed<Format> ? c[0][2 * t + i] : c[t][i];
  }
};

// The lane's element i of an MMA tile belongs to this one of the tile's outputs.
template <class Format>
__device__ u32 output_in_tile(u32 lane, int i) {
  return kIsTransposed<Format> ? lane / 4 : lane % 4 * 2 + i % 2;
}

// A stage of 4-bit weights holds four MMA tiles. This calls `multiply(first tile)` for each run of
// kRun that `tiles` has a bit for, unless the warp's part lies past K and is stale.
template <class Op, int kRun, class Multiply>
__device__ void for_each_tile_run(u32 tiles, u32 vectors, Multiply multiply) {
  if (!Op::kWholeKBlocks && !__any_sync(kAllLanes, vectors)) return;
  if constexpr (kRun == 2) {
    // No branch parts a full stage's MMAs from their scaling, so the halves overlap.
    if (tiles >> 2 & 1) {
      multiply(0);
      multiply(2);
    } else {
      multiply(0);
    }
  } else {
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      if (t == 0 || tiles >> t & 1) multiply(t);
    }
  }
}

}  // namespace mpk
