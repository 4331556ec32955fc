// Linear and Experts are built on one skinny GEMM, which is a GEMV at batch size 1:
//
//     C[M x N] = A[M x K] * B[N x K]^T      A is the activations, and B is the weights.
//
// It is bound by reading B. So B streams through the ring by TMA, and A goes from L2 straight to
// registers, where it takes no shared memory whatever K is.
//
// A task's tile is a range of N. It is cut into n-blocks, and K is cut into k-blocks. A ring stage
// holds one k-block of one MMA tile of an n-block, of two in FP8, or of four in 4 bits:
//
//                  <-------------- BLOCK_K = 1024 -------------->
//                   warp 0   warp 1                      warp 7
//               ^  +--------+--------+------ ... -------+--------+
//               |  |        :        :  MMA tile 0      :        |  MMA_N = 8 weight rows
//               |  +--------+--------+------ ... -------+--------+
//     BLOCK_N = 64 |        :        :     ...          :        |
//               |  +--------+--------+------ ... -------+--------+
//               |  |        :        :  MMA tile 7      :        |
//               v  +--------+--------+------ ... -------+--------+
//                  <-WARP_K->
//
// This is split-K over the warps of one SM: every worker reads its WARP_K of every stage. The
// epilogue sums the warps' accumulators once an n-block, in a fixed order.
#pragma once

#include "ptx/mma.cuh"
#include "runtime/shared.cuh"

namespace mpk {

constexpr int BLOCK_M = MMA_M;
constexpr int BLOCK_N = MPK_BLOCK_N;
constexpr int BLOCK_K = MPK_BLOCK_K;
constexpr int WARP_K = BLOCK_K / kWorkerWarps;
constexpr int kMmaTiles = BLOCK_N / MMA_N;

// A lane reads its part of WARP_K as vectors of eight elements. Four lanes cover 32 of k with each.
constexpr int kVectors = WARP_K / 32;

// A lane holds MMA rows lane / 4 and lane / 4 + 8. The kernel for 8 rows needs only the first.
constexpr int kLaneRows = kRowLimit > 8 ? 2 : 1;

using MmaTile = float[4];  // It has the layout of ptx::mma's `acc`.

// Two of these bound a rectangle of a matrix.
struct Corner {
  u32 output;
  u32 k;
};

// An n-block has BLOCK_N weight rows, which `n` counts from 0. A gated GEMM, such as SwiGLU's,
// gives half of them to the gate and half to the up projection of the same outputs:
//
//                n = 0                        32                       63
//     plain      | outputs begin .. begin + 63                          |
//     gated      | gate: begin .. begin + 31  | up: begin .. begin + 31 |
struct NBlock {
  u32 begin;
  u32 tile_end;
  bool is_gated;

  __device__ u32 num_outputs() const { return is_gated ? BLOCK_N / 2 : BLOCK_N; }
  __device__ bool is_up(u32 n) const { return n >= num_outputs(); }
  __device__ u32 output(u32 n) const { return begin + (n & (num_outputs() - 1)); }
  __device__ bool has(u32 n) const { return output(n) < tile_end; }
  __device__ bool is_last() const { return begin + num_outputs() >= tile_end; }

  // Bit t is set if the n-block has MMA tile t.
  __device__ u32 tile_mask() const {
    const u32 mask = (1 << ceil_div(min(tile_end - begin, num_outputs()), MMA_N)) - 1;
    return is_gated ? mask | mask << kMmaTiles / 2 : mask;
  }

  // The result says whether the tile has another n-block.
  __device__ bool advance() {
    begin += num_outputs();
    return begin < tile_end;
  }
};

}  // namespace mpk
