// This is the inner step of the GEMM's main loop, which Linear and Experts share: a warp multiplies
// its A fragments by the weights of one ring stage. shapes.cuh shows the tiling.
#pragma once

#include "gemm/fragments.cuh"
#include "gemm/stage.cuh"

namespace mpk {

using MmaTile = float[4];  // It has the layout of ptx::mma's `acc`.

// These are one warp's partial sums over its part of K, for one m-block and one n-block.
struct Accumulators {
  MmaTile c[kMmaTiles] = {};
  float squares[2] = {};  // A fused norm needs these, for the lane's two MMA rows.
};

// This adds the stage's products to `acc`, which has an element for each of its MMA tiles. Only the
// lane's first `vectors` lie within K. The stage is released only by the last m-block that uses it.
template <class Op>
__device__ void multiply_stage(Worker& worker, u32 vectors, const MmaOperands& a,
                               bool is_last_m_block, MmaTile* acc) {
  using Format = typename Op::Format;
  using Stage = WeightStage<Format>;
  using Vector = typename Format::Vector;

  // Wait at the full barrier, and read the B fragments and their scales.
  const char* stage = worker.await_stage();
  const char* own = stage + worker.lane / 4 * Stage::kPitch + Stage::bytes_of(first_k_of(worker));
  Vector stored[Stage::kTiles][kVectors] = {};
  [[maybe_unused]] float2 scales[Stage::kTiles];
  u32 read_bits = 0;
#pragma unroll
  for (int t = 0; t < Stage::kTiles; ++t) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (Op::kWholeKBlocks || v < vectors) {
        stored[t][v] = reinterpret_cast<const Vector*>(own + t * MMA_N * Stage::kPitch)[4 * v];
        read_bits |= stored[t][v].y;
      }
    }
    if constexpr (Format::kScales > 0) {
      const float* all = reinterpret_cast<const float*>(stage + Stage::kScalesOffset);
      scales[t] = Format::read(all, t, worker.warp, worker.lane);
      read_bits |= __float_as_uint(scales[t].x);
    }
  }

  // Arrive at the empty barrier, so that the next TMA copy overlaps the MMAs.
  if (is_last_m_block) worker.release_stage_after(read_bits);
  worker.ring.advance();

  // Issue the MMAs in two chains, since those on one accumulator run one after another.
  if constexpr (Format::kScales == 0) {
    MmaTile second = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint4 b = Format::widen(stored[0][v]);
      ptx::mma(acc[0], a[v][0], b.x, b.y);
      ptx::mma(second, a[v][1], b.z, b.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[0][i] += second[i];
  } else {
    // Each MMA tile is a chain, and its sums are scaled as they are added.
    MmaTile sums[Stage::kTiles] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int t = 0; t < Stage::kTiles; ++t) {
        const uint4 b = Format::widen(stored[t][v]);
        ptx::mma(sums[t], a[v][0], b.x, b.y);
        ptx::mma(sums[t], a[v][1], b.z, b.w);
      }
    }
#pragma unroll
    for (int t = 0; t < Stage::kTiles; ++t) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneRows; ++i) {
        const float scale = (i % 2 ? scales[t].y : scales[t].x) * Format::kScaleGain;
        acc[t][i] = fmaf(sums[t][i], scale, acc[t][i]);
      }
    }
  }
}

}  // namespace mpk
