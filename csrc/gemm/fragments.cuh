// These are the GEMM's A fragments: the activations that a warp loads straight into registers, for
// one m-block and its WARP_K of one k-block (see shapes.cuh).
//
// A lane holds kVectors vectors of eight elements, for MMA rows lane / 4 and lane / 4 + 8:
//
//                 <----- vector 0 -----> <----- vector 1 ----->
//            k =  0     8     16    24    32    40    48    56    ...  WARP_K
//                +-----+-----+-----+-----+-----+-----+-----+-----+
//     MMA row 0  |  0  |  1  |  2  |  3  |  0  |  1  |  2  |  3  |     Each cell names its lane.
//     MMA row 1  |  4  |  5  |  6  |  7  |  4  |  5  |  6  |  7  |
//        ...
//
// The MMA expects another order of k (see ptx/mma.cuh), but a dot product does not care as long as
// A and B agree. So both are read 16 bytes at a time, with no ldmatrix, and a vector feeds two
// MMAs.
//
// An RMS norm can be fused in. Its weight multiplies A here, and the squares are summed on the way.
// Its scale is one number a row, so the epilogue applies it. The norm then costs no dependency and
// no second read of the activations.
#pragma once

#include "gemm/shapes.cuh"
#include "runtime/worker.cuh"

namespace mpk {

// Each vector makes the A operands of two MMAs.
using MmaOperands = uint4[kVectors][2];

// A lane's vector 0 starts at this k of a k-block, in A and in B.
__device__ inline u32 first_k_of(const Worker& worker) {
  return worker.warp * WARP_K + worker.lane % 4 * 8;
}

// The arguments of the worker's task must be K and the norm's epsilon.
template <class Op>
struct Fragments {
  const Worker& worker;
  const u32 k = worker.arguments().size;
  const u32 num_k_blocks = ceil_div(k, BLOCK_K);
  const bool is_normed = worker.has(Op::norm);
  const u32 lane_k = first_k_of(worker);
  uint4 values[2][kVectors] = {};  // The lane has two MMA rows.
  uint4 norm[kVectors] = {};

  // Only this many of the lane's vectors lie within K. Beyond K a stage holds stale bytes, which
  // may be NaN, so both A and B must read as zero there.
  __device__ u32 vectors_in(u32 k_block) const {
    const int left = k - k_block * BLOCK_K - lane_k;
    if constexpr (Op::kWholeKBlocks) return left > 0 ? kVectors : 0;
    return min(max(left + 31, 0) / 32, kVectors);
  }

  // An MMA row that is not in the batch may keep old values, since its results are never used.
  static __device__ void load(uint4 (&into)[kVectors], const uint4* from, u32 vectors) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (Op::kWholeKBlocks ? vectors : v < vectors)
        into[v] = ptx::load(from + 4 * v);
      else if (!Op::kWholeKBlocks)
        into[v] = {};
    }
  }

  __device__ void clear() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) values[0][v] = values[1][v] = norm[v] = {};
  }

  __device__ Written written() const {
    Written result;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      result.see(values[0][v]);
      result.see(values[1][v]);
    }
    return result;
  }

  // This fills `a`, and returns the sums of squares of the lane's two MMA rows if there is a norm.
  // They are the diagonal of A * A^T, so only diagonal_lane(m) has those of MMA rows m and m + 8.
  __device__ float2 make_operands(MmaOperands& a) const {
    // Interleave the two MMA rows, as the MMA expects them.
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint4 low = values[0][v];
      const uint4 high = values[1][v];
      a[v][0] = {low.x, high.x, low.y, high.y};
      a[v][1] = {low.z, high.z, low.w, high.w};
    }
    const float2 squares = is_normed ? apply_norm(a) : float2{};
    if constexpr (Op::Format::kGain != 1) apply_gain(a);
    return squares;
  }

  // This lane holds element [m][m] of an 8 x 8 accumulator.
  static __device__ u32 diagonal_lane(u32 m) { return 4 * m + m / 2; }

 private:
  __device__ float2 apply_norm(MmaOperands& a) const {
    // Sum the squares on the tensor cores, then multiply by the norm's weight.
    float squares[2][4] = {};
    const auto normalize = [&](uint4& x, u32 norm0, u32 norm1) {
      ptx::mma(squares[0], x, x.x, x.z);
      ptx::mma(squares[1], x, x.y, x.w);
      x = {weigh(x.x, norm0), weigh(x.y, norm0), weigh(x.z, norm1), weigh(x.w, norm1)};
    };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      normalize(a[v][0], norm[v].x, norm[v].y);
      normalize(a[v][1], norm[v].z, norm[v].w);
    }

    // The diagonal is in a lane's first column for an even MMA row, and in its second for an odd.
    return worker.lane / 4 % 2 ? float2{squares[0][1], squares[1][3]}
                               : float2{squares[0][0], squares[1][2]};
  }

  static __device__ void apply_gain(MmaOperands& a) {
    const u32 gain = ptx::narrow_pair(Op::Format::kGain, Op::Format::kGain);
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      uint4& x = a[i / 2][i % 2];
      x.x = ptx::multiply_pairs(x.x, gain);
      x.z = ptx::multiply_pairs(x.z, gain);
      if constexpr (kLaneRows == 1) continue;
      x.y = ptx::multiply_pairs(x.y, gain);
      x.w = ptx::multiply_pairs(x.w, gain);
    }
  }

  // Gemma's norm multiplies by 1 + weight. An FMA does not round that sum, which would lose the
  // weight's low bits.
  __device__ u32 weigh(u32 x, u32 weight) const {
    return Op::norm_offset(worker.body()) ? ptx::multiply_add_pairs(x, weight, x)
                                          : ptx::multiply_pairs(x, weight);
  }
};

// These fragments hold the rows of the batch in their order, for Linear.
//
// A batch of up to four rows would leave most MMA rows idle. Its next k-blocks are folded into
// those, so that one trip to L2 loads up to eight k-blocks. Each cell gives k-block:row.
//
//                       MMA row   0    1    2    3    4    5    6    7
//     1 row,     row_bits = 0    0:0  1:0  2:0  3:0  4:0  5:0  6:0  7:0
//     2 rows,    row_bits = 1    0:0  0:1  1:0  1:1  2:0  2:1  3:0  3:1
//     3-4 rows,  row_bits = 2    0:0  0:1  0:2  0:3  1:0  1:1  1:2  1:3
//     more rows, row_bits = 3    0:0  0:1  0:2  0:3  0:4  0:5  0:6  0:7
template <class Op>
struct BatchFragments : Fragments<Op> {
  using Base = Fragments<Op>;
  using Base::lane_k, Base::load, Base::values, Base::worker;

  const uint4* source;  // The lane's first MMA row is loaded from here.
  u32 vectors[2];       // Its two MMA rows load this many vectors.

  const u32 row_bits = kRowLimit > 8 ? 3 : 32 - __clz(worker.rows() - 1);
  // These are the two numbers in the cell of this lane's MMA row.
  const u32 row = worker.lane / 4 % (1 << row_bits);
  const u32 k_blocks_ahead = worker.lane / 4 >> row_bits;

  __device__ u32 k_blocks_at_once() const { return 8 >> row_bits; }

  // This MMA row holds row 0 of the k-block.
  __device__ u32 first_mma_row(u32 k_block) const { return (k_block << row_bits) % 8; }

  // This sets what fetch() loads. No task writes the norm's weight, so that is loaded at once.
  __device__ void seek(u32 first_k_block, u32 m_block) {
    const u32 k_block = first_k_block + k_blocks_ahead;
    const u32 low_row = m_block * BLOCK_M + row;
    const u32 offset = k_block * BLOCK_K + lane_k;
    source = reinterpret_cast<const uint4*>(worker.operand(Op::input, low_row) + offset);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      vectors[i] = low_row + 8 * i < worker.rows() ? this->vectors_in(k_block) : 0;
    if (this->is_normed)
      load(this->norm, reinterpret_cast<const uint4*>(worker.operand(Op::norm) + offset),
           vectors[0]);
  }

  // This issues the loads and does not wait. They may find sentinels, until await() has returned.
  __device__ void fetch() {
    load(values[0], source, vectors[0]);
    // A uint4 is eight elements, so the stride in elements moves `source` on by eight rows.
    if constexpr (kRowLimit > 8) load(values[1], source + worker.stride(Op::input, 0), vectors[1]);
  }

  // This fetches again until no sentinel is left. A producer writes all rows of a column together,
  // so the other rows are not polled while row 0 is missing. That spares L2's bandwidth.
  __device__ void await() {
    worker.poll([&] {
      const Written written = this->written();
      const u32 missing_lanes = __ballot_sync(kAllLanes, !written.all());
      // Each MMA row has four bits of the ballot.
      const bool should_poll =
          row == 0 || (missing_lanes >> 4 * first_mma_row(k_blocks_ahead)) % 16 == 0;
      if (!written.all() && should_poll) fetch();
      return !missing_lanes;
    });
  }
};

}  // namespace mpk
