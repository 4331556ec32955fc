// output[row] = scale * table[token of row], for the tile's columns.
#pragma once

#include "runtime/dispatcher.cuh"

namespace mpk {

template <class Op>
struct Embedding : Body {
  static __device__ uint4 scaled(const Worker& worker, uint4 pairs) {
    if constexpr (Op::factor == kAbsent && Op::kScale == 1) {
      return never_unwritten(pairs);
    } else {
      float scale = Op::kScale;
      if constexpr (Op::factor != kAbsent)
        scale = ptx::widen(ptx::load(worker.operand(Op::factor)));
      const auto times = [&](u32 pair) {
        const float2 x = ptx::widen_pair(pair);
        return ptx::narrow_pair(x.x * scale, x.y * scale);
      };
      return {times(pairs.x), times(pairs.y), times(pairs.z), times(pairs.w)};
    }
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    worker.await_inputs();
    for (u32 row = worker.warp; row < worker.rows(); row += kWorkerWarps) {
      const Half* from = worker.operand(Op::table, worker.shared.rows[row].token);
      Half* to = worker.operand(Op::output, row);
      for (u32 column = tile.begin + 8 * worker.lane; column < tile.end; column += 8 * 32)
        ptx::store(reinterpret_cast<uint4*>(to + column),
                   scaled(worker, ptx::load(reinterpret_cast<const uint4*>(from + column))));
    }
  }
};

}  // namespace mpk
