// Multiplies streamed weights by an input in registers. Projections and experts are built on it.
//
// The work comes in passes of 64 weight rows: 64 outputs, or 32 gates and their 32 ups. A stage
// holds a strip of 8 rows by one chunk of columns. Each warp keeps its columns of the input in
// registers for all strips of the chunk, so the input needs no shared memory at any k. The
// warps' sums meet once a pass, in a fixed order.
//
// A norm's weight multiplies the input, but its scale, one number a row, waits until the end: the
// squares are summed on the way, and the norm costs no dependency and no pass of its own.
#pragma once

#include "ops/fragments.cuh"

namespace mpk {

constexpr int kStripRows = 8, kStrips = 8, kPassRows = kStrips * kStripRows;
constexpr int kRowsEach = kRowLimit > 8 ? 2 : 1;  // of a block, for a lane or a warp
constexpr int kStripPadding = 64, kStripPitch = kChunkColumns * sizeof(Half) + kStripPadding;
static_assert(kStripRows * kStripPitch <= kStageBytes && kStrips <= kStages);

struct Pass {
  u32 begin, tile_end;
  bool is_gated;

  __device__ u32 outputs() const { return is_gated ? kPassRows / 2 : kPassRows; }
  __device__ bool is_up(u32 pass_row) const { return pass_row >= outputs(); }
  __device__ u32 output(u32 pass_row) const { return begin + (pass_row & (outputs() - 1)); }
  __device__ bool has(u32 pass_row) const { return output(pass_row) < tile_end; }
  __device__ bool is_last() const { return begin + outputs() >= tile_end; }
  __device__ bool advance() { return (begin += outputs()) < tile_end; }
};

// One warp's sums for one block of rows.
struct Sums {
  float products[kStrips][4] = {}, squares[2] = {};
};

struct SharedSums {
  static constexpr int kSquares = kPassRows;  // in the padding that spreads rows over banks
  float sums[kWorkerWarps][kBlockRows][kPassRows + 8];
};

template <class Op>
__device__ void multiply_stage(Worker& worker, u32 offset, u32 steps, const Operands& a,
                               bool is_last_use, float (&sums)[4]) {
  const uint4* row = reinterpret_cast<const uint4*>(worker.await_stage() + offset);
  uint4 weights[kSteps] = {};
  u32 last_read = 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    if (Op::kWholeChunks || step < steps) last_read |= (weights[step] = row[4 * step]).w;
  if (is_last_use) worker.release_stage_after(last_read);
  worker.ring.advance();

  float second_chain[4] = {};  // matrix instructions on one accumulator serialise
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::mma(sums, a[step][0], weights[step].x, weights[step].y);
    ptx::mma(second_chain, a[step][1], weights[step].z, weights[step].w);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += second_chain[i];
}

__device__ inline void share_sums(Worker& worker, u32 first_row, u32 rows, const Sums& sums) {
  const u32 row = worker.lane / 4, column = worker.lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    if (first_row + row + 8 * i >= rows) continue;
    float* shared = worker.scratch<SharedSums>().sums[worker.warp][row + 8 * i];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      *reinterpret_cast<float2*>(shared + strip * kStripRows + column) = {
          sums.products[strip][2 * i], sums.products[strip][2 * i + 1]};
    if (column == 0) shared[SharedSums::kSquares] = sums.squares[i];
  }
}

// Once every warp has shared its sums.
__device__ inline float total(const Worker& worker, u32 row, u32 pass_row) {
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWorkerWarps; ++warp)
    sum += worker.scratch<SharedSums>().sums[warp][row][pass_row];
  return sum;
}

template <class Op>
__device__ float norm_scale(const Fragments<Op>& input, u32 row) {
  const float mean_square = __fdividef(total(input.worker, row, SharedSums::kSquares), input.k);
  return input.is_normed ? rsqrtf(mean_square + input.worker.arguments().scalar) : 1;
}

// In the tanh approximation a GELU is, like a SiLU, its argument times a sigmoid.
template <class Op>
__device__ float gate(const Worker& worker, float x) {
  const float logit = Op::is_gelu(worker.body()) ? x * (1.5957691f + 0.071354814f * x * x) : x;
  return __fdividef(x, 1 + __expf(-logit));
}

}  // namespace mpk
