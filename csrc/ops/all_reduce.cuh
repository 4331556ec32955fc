// output = residual + cap(scale * the sum of the pieces), a thread for each eight columns of a row.
// Peers push the pieces, so this is the receiving half of an all-reduce, or with one piece of an
// all-gather. Every rank adds the same values in the same order, and so gets the same bits.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct AllReduce : Body {
  struct Terms {
    uint4 pieces[Op::kPieces], residual;
  };

  static __device__ uint4* at(const Worker& worker, int slot, u32 row, u32 column) {
    return reinterpret_cast<uint4*>(worker.operand(slot, row) + column);
  }

  static __device__ bool is_written(uint4 pairs) {
    Written written;
    written.see(pairs);
    return written.all();
  }

  // Returns the first rank that has yet to write its term.
  static __device__ u32 fetch(const Worker& worker, u32 row, u32 column, Terms& terms) {
#pragma unroll
    for (int i = 0; i < Op::kPieces; ++i)
      terms.pieces[i] = ptx::load_system(at(worker, Op::piece0 + i, row, column));
    if constexpr (Op::residual != kAbsent)
      terms.residual = ptx::load(at(worker, Op::residual, row, column));
    u32 late = is_written(terms.residual) ? kNone : worker.launch.peers.rank;
#pragma unroll
    for (int i = Op::kPieces - 1; i >= 0; --i)
      if (!is_written(terms.pieces[i])) late = i + column / Op::kShard;
    return late;
  }

  static __device__ float scale_and_cap(float x) {
    return Op::kSoftCap ? Op::kSoftCap * tanhf(x * Op::kScale) : x * Op::kScale;
  }

  static __device__ u32 combine(const Terms& terms, u32 uint4::* pair) {
    float2 sum = {};
#pragma unroll
    for (const uint4& piece : terms.pieces) {
      const float2 x = ptx::widen_pair(piece.*pair);
      sum = {sum.x + x.x, sum.y + x.y};
    }
    const float2 residual = ptx::widen_pair(terms.residual.*pair);
    return ptx::narrow_pair(scale_and_cap(sum.x) + residual.x, scale_and_cap(sum.y) + residual.y);
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    const u32 each = (tile.end - tile.begin) / 8, count = each * worker.rows();
    worker.await_inputs();
#pragma unroll 1
    for (u32 first = 32 * worker.warp; first < count; first += 32 * kWorkerWarps) {
      const u32 nth = first + worker.lane, row = nth / each, column = tile.begin + nth % each * 8;
      Terms terms{};
      {
        const Stopwatch waiting(worker.trace.dependency_cycles);
        await_peers(worker.launch, worker.current().index,
                    [&] { return nth < count ? fetch(worker, row, column, terms) : kNone; });
      }
      if (nth < count && column < Op::kWidth)  // a row is padded, so a whole store is safe
        ptx::store(at(worker, Op::output, row, column),
                   uint4{combine(terms, &uint4::x), combine(terms, &uint4::y),
                         combine(terms, &uint4::z), combine(terms, &uint4::w)});
    }
  }
};

}  // namespace mpk
