// AllReduce is the receiving side of a one-shot all-reduce, with a fused epilogue:
//
//     output = residual + soft_cap(scale * the sum of the pieces)
//
// Each rank's producer has pushed its piece into this rank's memory (see runtime/peers.cuh). Every
// rank adds the same values in the same order, and so gets the same bits. An all-gather is the
// case of one piece, of which each rank pushes kShard columns.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct AllReduce : Body {
  // A thread sums these, for eight columns of one row.
  struct Terms {
    uint4 pieces[Op::kPieces];
    uint4 residual;
    uint4 residual_remainder;
  };

  static __device__ uint4* at(const Worker& worker, int id, u32 row, u32 column) {
    return reinterpret_cast<uint4*>(worker.operand(id, row) + column);
  }

  static __device__ bool is_written(uint4 pairs) {
    Written written;
    written.see(pairs);
    return written.all();
  }

  // The result is the first rank that has yet to write its term, or kNone.
  static __device__ u32 load_terms(const Worker& worker, u32 row, u32 column, Terms& terms) {
#pragma unroll
    for (int i = 0; i < Op::kPieces; ++i)
      terms.pieces[i] = ptx::load_system(at(worker, Op::piece0 + i, row, column));
    if constexpr (Op::residual != kAbsent)
      terms.residual = ptx::load(at(worker, Op::residual, row, column));
    if constexpr (Op::residual_remainder != kAbsent)
      terms.residual_remainder = ptx::load(at(worker, Op::residual_remainder, row, column));
    const bool has_residual = is_written(terms.residual) && is_written(terms.residual_remainder);
    u32 late_rank = has_residual ? kNone : worker.launch.peers.rank;
#pragma unroll
    for (int i = Op::kPieces - 1; i >= 0; --i) {
      if (!is_written(terms.pieces[i])) late_rank = i + column / Op::kShard;
    }
    return late_rank;
  }

  // With a soft cap, the scale already includes the division by the cap.
  static __device__ float scale_and_cap(float x) {
    return Op::kSoftCap ? Op::kSoftCap * tanhf(x * Op::kScale) : x * Op::kScale;
  }

  // This sums one pair of the eight columns.
  static __device__ void reduce(const Terms& terms, u32 uint4::* pair, uint4& output,
                                uint4& remainder) {
    float2 sum = {};
#pragma unroll
    for (const uint4& piece : terms.pieces) {
      const float2 x = ptx::widen_pair(piece.*pair);
      sum = {sum.x + x.x, sum.y + x.y};
    }
    const float2 high = ptx::widen_pair(terms.residual.*pair);
    const float2 low = ptx::widen_pair(terms.residual_remainder.*pair);
    sum = {scale_and_cap(sum.x) + (high.x + low.x), scale_and_cap(sum.y) + (high.y + low.y)};
    output.*pair = ptx::narrow_pair(sum.x, sum.y);
    remainder.*pair = ptx::narrow_remainder_pair(sum.x, sum.y);
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    const u32 row_vectors = (tile.end - tile.begin) / 8;
    const u32 vectors = row_vectors * worker.rows();
    worker.await_inputs();
#pragma unroll 1
    for (u32 first = 32 * worker.warp; first < vectors; first += 32 * kWorkerWarps) {
      const u32 v = first + worker.lane;
      const u32 row = v / row_vectors;
      const u32 column = tile.begin + v % row_vectors * 8;

      // Wait for every rank's piece, and for the residual.
      Terms terms{};
      {
        const Stopwatch waiting(worker.trace.dependency_cycles);
        await_peers(worker.launch, worker.current().index,
                    [&] { return v < vectors ? load_terms(worker, row, column, terms) : kNone; });
      }

      // Reduce and store. Rows are padded, so a whole vector is always safe to store.
      if (v < vectors && column < Op::kWidth) {
        uint4 output, remainder;
        reduce(terms, &uint4::x, output, remainder);
        reduce(terms, &uint4::y, output, remainder);
        reduce(terms, &uint4::z, output, remainder);
        reduce(terms, &uint4::w, output, remainder);
        worker.write(at(worker, Op::output, row, column), output);
        if constexpr (Op::remainder != kAbsent)
          worker.write(at(worker, Op::remainder, row, column), remainder);
      }
      __syncwarp();
    }
  }
};

}  // namespace mpk
