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
// A and B agree. So both are read a vector at a time, with no ldmatrix, and it feeds two MMAs.
#pragma once

#include "gemm/shapes.cuh"
#include "runtime/worker.cuh"

namespace mpk {

// A lane's vector 0 starts at this k of a k-block, in A and in B.
__device__ inline u32 first_k_of(const Worker& worker) {
  return worker.warp * WARP_K + worker.lane % 4 * 8;
}

// The arguments of the worker's task must be K and the norm's epsilon.
template <class Op>
struct Fragments {
  const Worker& worker;
  const bool is_normed = worker.has(Op::norm);
  const u32 k = worker.arguments().size;
  const u32 num_k_blocks = ceil_div(k, BLOCK_K);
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
    Written parts[kVectors];  // Separate maxima do not wait for each other.
    Written result;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) parts[v].see(values[i][v]);
      result.see(parts[v]);
    }
    return result;
  }
};

// These fragments hold the rows of the batch in their order, for BatchGemm.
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

  const u32 row_bits = kRowLimit > 8 ? 3 : ptx::kept(32 - __clz(worker.rows() - 1));
  // These are the two numbers in the cell of this lane's MMA row.
  const u32 row = worker.lane / 4 % (1 << row_bits);
  const u32 k_blocks_ahead = worker.lane / 4 >> row_bits;

  // The kernel for 32 rows has no registers to keep these in, and finds them for each k-block.
  static constexpr bool kKeepsAddresses = kRowLimit <= BLOCK_M;
  const uint4* const kept_values = first_values();
  const uint4* const kept_norm = first_norm();

  const uint4* source;  // fetch() loads the first MMA row from here.
  u32 vectors[2];       // It loads this many vectors of the two MMA rows.

  __device__ u32 k_blocks_at_once() const { return 8 >> row_bits; }

  // This MMA row holds row 0 of the k-block.
  __device__ u32 first_mma_row(u32 k_block) const { return (k_block << row_bits) % 8; }

  // This sets what fetch() loads. No task writes the norm's weight, so that is loaded at once.
  __device__ void seek(u32 first_k_block, u32 m_block) {
    const u32 offset = first_k_block * (BLOCK_K / 8);
    // A uint4 is eight elements, so the stride in elements moves on by eight rows.
    source = (kKeepsAddresses ? kept_values : first_values()) + offset +
             (m_block ? BLOCK_M / 8 * worker.stride(Op::input, 0) : 0);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool exists = m_block * BLOCK_M + 8 * i + row < worker.rows();
      vectors[i] = exists * this->vectors_in(first_k_block + k_blocks_ahead);
    }
    const uint4* weights = kKeepsAddresses ? kept_norm : first_norm();
    load(this->norm, weights + offset, this->is_normed ? vectors[0] : 0);
  }

  // This issues the loads and does not wait. They may find sentinels, until await() has returned.
  __device__ void fetch() {
    load(values[0], source, vectors[0]);
    if constexpr (kRowLimit > 8) load(values[1], source + worker.stride(Op::input, 0), vectors[1]);
  }

  // This fetches again until no sentinel is left. A producer writes all rows of a column together,
  // so the other rows are not polled while row 0 is missing. That spares L2's bandwidth.
  __device__ void await() {
    worker.poll([&] {
      const Written written = this->written();
      const u32 missing_lanes = __ballot_sync(kAllLanes, !written.all());
      if (!missing_lanes) return true;

      // Each MMA row has four bits of the ballot.
      const bool should_poll =
          row == 0 || (missing_lanes >> 4 * first_mma_row(k_blocks_ahead)) % 16 == 0;
      if (!written.all() && should_poll) fetch();
      return false;
    });
  }

 private:
  // These are the lane's first vectors, of its first MMA row and of the norm's weight.
  __device__ const uint4* first_values() const {
    return first_vector(worker.operand(Op::input, row));
  }

  __device__ const uint4* first_norm() const {
    return Op::norm == kAbsent ? nullptr : first_vector(worker.operand(Op::norm));
  }

  __device__ const uint4* first_vector(const Half* start) const {
    return reinterpret_cast<const uint4*>(start + k_blocks_ahead * BLOCK_K + lane_k);
  }
};

}  // namespace mpk
