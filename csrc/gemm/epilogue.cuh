// These are the parts of the GEMM's epilogue, for Linear and Experts: the split-K reduction through
// shared memory, a fused norm's scale, and a dense gate's activation function.
//
// The reduction also changes the layout. Before it, every warp has partial sums of the whole
// BLOCK_M x BLOCK_N. After it, warp w has m = w and w + 8, and a lane has n = lane and lane + 32.
// So a gate and its up projection meet in one lane, and a warp's stores are contiguous.
#pragma once

#include "gemm/mainloop.cuh"

namespace mpk {

// This is the layout of the scratch space. Eight floats of padding spread the MMA rows over the
// banks, and the first of them holds the sum of squares.
struct SplitKPartials {
  static constexpr int kRows = kRowLimit < BLOCK_M ? kRowLimit : BLOCK_M;
  static constexpr int kSquares = BLOCK_N;
  float values[kWorkerWarps][kRows][BLOCK_N + 8];
};

// The m-block starts at `first_m`, and the GEMM's M is `num_m`. The workers must sync before this
// if any of them may still be reading the previous partials, and again after it.
template <class Format>
__device__ void store_partials(Worker& worker, u32 first_m, u32 num_m, const Accumulators& acc,
                               bool has_squares = true) {
  const u32 m = worker.lane / 4;
  const u32 n = worker.lane % 4 * 2;
  auto& own = worker.scratch<SplitKPartials>().values[worker.warp];
  if constexpr (kIsTransposed<Format>) {
    // The lane's two numbers trade their meanings, but for the squares.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (n + i >= num_m) continue;
#pragma unroll
      for (int t = 0; t < kMmaTiles; ++t) own[n + i][t * MMA_N + m] = acc.c[t][i];
    }
    if (n == 0 && has_squares) own[m][SplitKPartials::kSquares] = acc.squares[0];
  } else {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      if (first_m + m + 8 * i >= num_m) continue;
      float* partials = own[m + 8 * i];
#pragma unroll
      for (int t = 0; t < kMmaTiles; ++t)
        *reinterpret_cast<float2*>(partials + t * MMA_N + n) = {acc.c[t][2 * i],
                                                                acc.c[t][2 * i + 1]};
      if (n == 0 && has_squares) partials[SplitKPartials::kSquares] = acc.squares[i];
    }
  }
}

// The result is C[m][n] of the block. The order of the sum is fixed, so its bits are too.
__device__ inline float reduce_split_k(const Worker& worker, u32 m, u32 n) {
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWorkerWarps; ++warp)
    sum += worker.scratch<SplitKPartials>().values[warp][m][n];
  return sum;
}

// The result is the reciprocal RMS of the block's MMA row m, or 1 if no norm is fused in.
template <class Op>
__device__ float norm_scale(const Fragments<Op>& input, u32 m) {
  const float squares = reduce_split_k(input.worker, m, SplitKPartials::kSquares);
  const float mean_square = __fdividef(squares, input.k);
  return input.is_normed ? rsqrtf(mean_square + input.worker.arguments().scalar) : 1;
}

// In the tanh approximation a GELU is, like a SiLU, its argument times a sigmoid.
template <class Op>
__device__ float silu_or_gelu(const Worker& worker, float x) {
  const float z = Op::is_gelu(worker.body()) ? x * (1.5957691f + 0.071354814f * x * x) : x;
  return __fdividef(x, 1 + __expf(-z));
}

// With a soft cap, the scale already includes the division by the cap.
template <class Op>
__device__ float scale_and_cap(const Worker& worker, float x) {
  const float scale = Op::scale(worker.body());
  const float cap = Op::soft_cap(worker.body());
  if (scale != 1) x *= scale;
  return cap ? cap * tanhf(x) : x;
}

// This stores one output. On the residual stream it also stores what rounding dropped, which the
// next operator on the stream adds back.
template <class Op>
__device__ void store_sum(const Worker& worker, u32 row, u32 column, float sum) {
  worker.write(worker.operand(Op::output, row) + column, ptx::narrow(sum),
               Op::pushes(worker.body()));
  if (worker.has(Op::remainder))
    worker.write(worker.operand(Op::remainder, row) + column, ptx::narrow_remainder(sum));
}

}  // namespace mpk
