// The input of a product, which each warp fetches straight into registers: 128 of every 1,024
// columns (a chunk), for a block of 16 rows.
#pragma once

#include "runtime/roles.cuh"

namespace mpk {

constexpr int kBlockRows = 16, kChunkColumns = 1024;
constexpr int kWarpColumns = kChunkColumns / kWorkerWarps, kSteps = kWarpColumns / 32;

using Operands = uint4[kSteps][2];

// A lane holds eight columns of each step of 32, for block rows lane / 4 and lane / 4 + 8. The
// matrix instruction expects another order of columns, but a dot product does not care as long
// as weights and inputs agree.
template <class Op>
struct Fragments {
  const Worker& worker;
  const u32 k = worker.arguments().size, chunks = ceil_div(k, kChunkColumns);
  const bool is_normed = worker.has(Op::norm);
  const u32 column = worker.warp * kWarpColumns + worker.lane % 4 * 8;  // of step 0, in a chunk
  uint4 values[2][kSteps] = {}, norm[kSteps] = {};

  // Past column k a stage holds stale bytes, which may be NaN: those columns must read as zero.
  __device__ u32 steps_in(u32 chunk) const {
    const int left = k - chunk * kChunkColumns - column;
    if constexpr (Op::kWholeChunks) return left > 0 ? kSteps : 0;
    return min(max(left + 31, 0) / 32, kSteps);
  }

  // A row that is not in the batch may keep old values, since its results are never used.
  static __device__ void load(uint4 (&into)[kSteps], const uint4* from, u32 steps) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      if (Op::kWholeChunks ? steps : step < steps)
        into[step] = ptx::load(from + 4 * step);
      else if (!Op::kWholeChunks)
        into[step] = {};
  }

  __device__ void clear() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) values[0][step] = values[1][step] = norm[step] = {};
  }

  __device__ Written written() const {
    Written result;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      result.see(values[0][step]), result.see(values[1][step]);
    return result;
  }

  // Makes the A operands, and returns the low and high row's sums of squares. Those are the
  // diagonal of the input's product with its own transpose, so only diagonal_lane has a row's.
  __device__ float2 prepare(Operands& a) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint4 low = values[0][step], high = values[1][step];
      a[step][0] = {low.x, high.x, low.y, high.y};
      a[step][1] = {low.z, high.z, low.w, high.w};
    }
    if (!is_normed) return {};
    float squares[2][4] = {};
    const auto normalize = [&](uint4& x, u32 norm0, u32 norm1) {
      ptx::mma(squares[0], x, x.x, x.z);
      ptx::mma(squares[1], x, x.y, x.w);
      x = {weigh(x.x, norm0), weigh(x.y, norm0), weigh(x.z, norm1), weigh(x.w, norm1)};
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      normalize(a[step][0], norm[step].x, norm[step].y);
      normalize(a[step][1], norm[step].z, norm[step].w);
    }
    return worker.lane / 4 % 2 ? float2{squares[0][1], squares[1][3]}
                               : float2{squares[0][0], squares[1][2]};
  }

  static __device__ u32 diagonal_lane(u32 row) { return 4 * row + row / 2; }

 private:
  // x * weight, or x * (1 + weight) without rounding that sum, which would lose the low bits.
  __device__ u32 weigh(u32 x, u32 weight) const {
    return Op::norm_offset(worker.body()) ? ptx::multiply_add_pairs(x, weight, x)
                                          : ptx::multiply_pairs(x, weight);
  }
};

}  // namespace mpk
