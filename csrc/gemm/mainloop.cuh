// This is the inner step of the GEMM's main loop, which Linear and Experts share: a warp multiplies
// its A operands by the weights of one ring stage. shapes.cuh shows the tiling.
#pragma once

#include "gemm/fp4.cuh"
#include "gemm/machete.cuh"
#include "gemm/operands.cuh"
#include "gemm/packed.cuh"

namespace mpk {

// The main loop fetches the next activations while it multiplies the current ones. A kernel that
// would spill is built again with MPK_LEAN, which saves those registers.
#ifdef MPK_LEAN
constexpr bool kDoubleBuffered = false;
#else
constexpr bool kDoubleBuffered = true;
#endif

// These are one warp's partial sums over its part of K, for one m-block and one n-block.
struct Accumulators {
  MmaTile c[kMmaTiles] = {};
  float squares[2] = {};  // A fused norm needs these, for the lane's two MMA rows.
};

// A second m-block reads a k-block's stages again, if the ring holds them all. Otherwise the loader
// streams them for each m-block, and finds them in L2 the second time.
template <class Op>
constexpr bool kRereadsStages = kMmaTiles / Op::Format::Stage::kTiles <= kStages;

template <class Op>
__device__ constexpr u32 streams_for(u32 m_blocks) {
  return kRereadsStages<Op> ? 1 : m_blocks;
}

// This adds the next stage's products to `acc`, which has an element for each of its MMA tiles. Bit
// t of `tiles` is set if it has tile t, and only the lane's first `vectors` lie within K. The last
// m-block that uses the stage releases it.
template <class Op>
__device__ void multiply_stage(Worker& worker, u32 tiles, u32 vectors,
                               const MmaOperands<Op>& operands, bool is_last_m_block,
                               MmaTile* acc) {
  using Format = typename Op::Format;

  // Wait at the full barrier, and read the B fragments and their scales.
  typename Format::template BFragments<Op> b(worker.await_stage(), worker, vectors);
  if constexpr (Format::kReadsLate) b.multiply(operands, tiles, vectors, acc);

  // Arrive at the empty barrier, so that the next TMA copy overlaps the MMAs.
  worker.release_stage_after(b.read_bits, is_last_m_block || !kRereadsStages<Op>);
  worker.ring.advance();
  if constexpr (!Format::kReadsLate) b.multiply(operands, tiles, vectors, acc);
}

// This calls `visit(t)` for each stage of an n-block with this tile_mask(), in one k-block. The
// stage's first MMA tile is t.
template <class Op, class Visit>
__device__ void for_each_stage(u32 tiles, Visit visit) {
#pragma unroll
  for (int t = 0; t < kMmaTiles; t += Op::Format::Stage::kTiles) {
    if (t == 0 || tiles >> t & 1) visit(t);
  }
}

}  // namespace mpk
