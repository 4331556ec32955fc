// A projection's input, which each warp fetches straight into registers, 128 of every 1,024
// columns (a chunk).
//
// A matrix instruction takes a block of 16 rows. A batch of up to four would leave most of them
// idle, so its next chunks ride in the spare ones, and one trip to L2 fetches up to eight chunks.
#pragma once

#include "runtime/roles.cuh"

namespace mpk {

constexpr int kBlockRows = 16, kChunkColumns = 1024;
constexpr int kWarpColumns = kChunkColumns / kWorkerWarps, kSteps = kWarpColumns / 32;

// A lane holds eight columns of each step of 32, for block rows lane / 4 and lane / 4 + 8. The
// matrix instruction expects another order of columns, but a dot product does not care as long
// as weights and inputs agree.
template <class Op>
struct Inputs {
  using Operands = uint4[kSteps][2];

  const Worker& worker;
  const u32 depth = worker.arguments().size, chunks = ceil_div(depth, kChunkColumns);
  const bool is_normed = worker.has(Op::norm);
  const u32 column = worker.warp * kWarpColumns + worker.lane % 4 * 8;  // of step 0, in a chunk
  // Chunks lie 2^row_bits of the first eight rows apart.
  const u32 row_bits = kRowLimit > 8 ? 3 : 32 - __clz(worker.rows() - 1);
  const u32 row = worker.lane / 4 % (1 << row_bits), chunks_ahead = worker.lane / 4 >> row_bits;
  uint4 values[2][kSteps] = {}, norm[kSteps] = {};

  const uint4* source;  // of the low row's last fetch; the high one is eight rows on
  u32 steps[2];         // of that fetch, in the low and the high row

  __device__ u32 chunks_at_once() const { return 8 >> row_bits; }

  // The block row that holds a chunk of batch row 0.
  __device__ u32 place(u32 chunk) const { return (chunk << row_bits) % 8; }

  // Past the depth a stage holds stale bytes, which may be NaN: those columns must read as zero.
  __device__ u32 steps_in(u32 chunk) const {
    const int left = depth - chunk * kChunkColumns - column;
    if constexpr (Op::kWholeChunks) return left > 0 ? kSteps : 0;
    return min(max(left + 31, 0) / 32, kSteps);
  }

  // Names the next fetch. The norm's weight is no task's output, so it is fetched at once.
  __device__ void aim(u32 first_chunk, u32 block) {
    const u32 chunk = first_chunk + chunks_ahead, low = block * kBlockRows + row;
    const u32 offset = chunk * kChunkColumns + column;
    source = reinterpret_cast<const uint4*>(worker.operand(Op::input, low) + offset);
#pragma unroll
    for (int i = 0; i < 2; ++i) steps[i] = low + 8 * i < worker.rows() ? steps_in(chunk) : 0;
    if (is_normed)
      load(norm, reinterpret_cast<const uint4*>(worker.operand(Op::norm) + offset), steps[0]);
  }

  __device__ void fetch() {
    load(values[0], source, steps[0]);
    if constexpr (kRowLimit > 8) load(values[1], source + worker.stride(Op::input, 0), steps[1]);
  }

  // Fetches again until all is written. A column's rows are written together, so while the first
  // is missing the others are left alone, which spares the bandwidth.
  __device__ void complete() {
    worker.poll([&] {
      Written written;
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        written.see(values[0][step]), written.see(values[1][step]);
      const u32 missing = __ballot_sync(kAllLanes, !written.all());
      const bool leads = row == 0 || (missing >> 4 * place(chunks_ahead)) % 16 == 0;
      if (!written.all() && leads) fetch();
      return !missing;
    });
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

  // A row that is not in the batch may keep old values, since its results are never used.
  static __device__ void load(uint4 (&into)[kSteps], const uint4* from, u32 steps) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      if (Op::kWholeChunks ? steps : step < steps)
        into[step] = ptx::load(from + 4 * step);
      else if (!Op::kWholeChunks)
        into[step] = {};
  }
};

}  // namespace mpk
