// This is the inner step of the GEMM's main loop, which Linear and Experts share: a warp multiplies
// its A operands by the weights of one ring stage. shapes.cuh shows the tiling.
#pragma once

#include "gemm/operands.cuh"
#include "gemm/stage.cuh"

namespace mpk {

using MmaTile = float[4];  // It has the layout of ptx::mma's `acc`.

// These are one warp's partial sums over its part of K, for one m-block and one n-block.
struct Accumulators {
  MmaTile c[kMmaTiles] = {};
  float squares[2] = {};  // A fused norm needs these, for the lane's two MMA rows.
};

// This adds the next stage's products to `acc`, which has an element for each of its MMA tiles.
// Only the lane's first `vectors` lie within K. The last m-block that uses the stage releases it.
template <class Op>
__device__ void multiply_stage(Worker& worker, u32 vectors, const MmaOperands<Op>& operands,
                               bool is_last_m_block, MmaTile* acc) {
  using Format = typename Op::Format;
  using Stage = WeightStage<Format>;
  using Vector = typename Format::Vector;
  constexpr bool kIsScaled = Format::kScales > 0;
  constexpr bool kInFloat16 = MmaOperands<Op>::kInFloat16;

  // Wait at the full barrier, and read the B fragments and their scales.
  const char* stage = worker.await_stage();
  const char* own = stage + worker.lane / 4 * Stage::kPitch + Stage::bytes_of(first_k_of(worker));
  Vector stored[Stage::kTiles][kVectors] = {};
  float2 scales[Stage::kTiles] = {};
  u32 read_bits = 0;
#pragma unroll
  for (int t = 0; t < Stage::kTiles; ++t) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (Op::kWholeKBlocks || v < vectors)
        stored[t][v] = reinterpret_cast<const Vector*>(own + t * MMA_N * Stage::kPitch)[4 * v];
      read_bits |= stored[t][v].y;
    }
    if constexpr (kIsScaled) {
      scales[t] = Format::read(Stage::scales_in(stage), t, worker.warp, worker.lane);
      read_bits |= __float_as_uint(scales[t].x);
    }
  }

  // Arrive at the empty barrier, so that the next TMA copy overlaps the MMAs.
  worker.release_stage_after(read_bits, is_last_m_block);
  worker.ring.advance();

  // Issue each tile's MMAs in two chains, since those on one accumulator run one after another.
  MmaTile chains[Stage::kTiles][2] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (int t = 0; t < Stage::kTiles; ++t) {
      const uint4 b = Format::widen(stored[t][v]);
      ptx::mma<kInFloat16>(kIsScaled ? chains[t][0] : acc[t], operands.a[v][0], b.x, b.y);
      ptx::mma<kInFloat16>(chains[t][1], operands.a[v][1], b.z, b.w);
    }
  }

  // Add the chains up, by the scales of their weights and of their activations.
#pragma unroll
  for (int t = 0; t < Stage::kTiles; ++t) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      if constexpr (kIsScaled) {
        const float scale = __fmul_rn(i % 2 ? scales[t].y : scales[t].x, operands.scales[i / 2]);
        acc[t][i] = fmaf(chains[t][0][i] + chains[t][1][i], scale, acc[t][i]);
      } else {
        acc[t][i] += chains[t][1][i];
      }
    }
  }
}

// This calls `visit(t)` for each stage of an n-block with this tile_mask(), in one k-block. The
// stage's first MMA tile is t.
template <class Op, class Visit>
__device__ void for_each_stage(u32 tiles, Visit visit) {
#pragma unroll
  for (int t = 0; t < kMmaTiles; t += WeightStage<typename Op::Format>::kTiles) {
    if (t == 0 || tiles >> t & 1) visit(t);
  }
}

}  // namespace mpk
