// output[row] = table[token of row], for the tile's columns.
#pragma once

#include "runtime/dispatcher.cuh"

namespace mpk {

template <class Op>
struct Embedding : Body {
  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    worker.await_inputs();
    for (u32 row = worker.warp; row < worker.rows(); row += kWorkerWarps) {
      const bf16* from = worker.operand(Op::table, worker.shared.rows[row].token);
      bf16* to = worker.operand(Op::output, row);
      for (u32 column = tile.begin + 8 * worker.lane; column < tile.end; column += 8 * 32)
        ptx::store(reinterpret_cast<uint4*>(to + column),
                   never_unwritten(ptx::load(reinterpret_cast<const uint4*>(from + column))));
    }
  }
};

}  // namespace mpk
