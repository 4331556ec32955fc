// This is the inner step of the GEMM's main loop, which Linear and Experts share: a warp multiplies
// its A fragments by the weights of one ring stage. shapes.cuh shows the tiling.
#pragma once

#include "gemm/fragments.cuh"

namespace mpk {

// These are one warp's partial sums over its part of K, for one m-block and one n-block.
struct Accumulators {
  float c[kMmaTiles][4] = {};  // Each MMA tile has the layout of ptx::mma's `acc`.
  float squares[2] = {};       // A fused norm needs these, for the lane's two MMA rows.
};

// The lane reads `vectors` vectors of weight row lane / 4, from byte `offset` of the stage on. The
// stage is released only by the last m-block that uses it.
template <class Op>
__device__ void multiply_stage(Worker& worker, u32 offset, u32 vectors, const MmaOperands& a,
                               bool is_last_m_block, float (&acc)[4]) {
  // Wait at the full barrier, and read the B fragments.
  const uint4* weights = reinterpret_cast<const uint4*>(worker.await_stage() + offset);
  uint4 b[kVectors] = {};
  u32 read_bits = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (Op::kWholeKBlocks || v < vectors) {
      b[v] = weights[4 * v];
      read_bits |= b[v].w;
    }
  }

  // Arrive at the empty barrier, so that the next TMA copy overlaps the MMAs.
  if (is_last_m_block) worker.release_stage_after(read_bits);
  worker.ring.advance();

  // Issue the MMAs in two chains, since those on one accumulator run one after another.
  float second_acc[4] = {};
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    ptx::mma(acc, a[v][0], b[v].x, b[v].y);
    ptx::mma(second_acc, a[v][1], b[v].z, b[v].w);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] += second_acc[i];
}

}  // namespace mpk
