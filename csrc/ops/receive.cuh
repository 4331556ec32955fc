// Receive computes output = input + residual, from the tensors that the previous pipeline-parallel
// rank sent. A warp takes a row, and a lane takes two columns at a time.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Receive : Body {
  static __device__ float2 load_or_zero(const Worker& worker, int id, u32 row, u32 pair) {
    if (id == kAbsent) return {};
    return ptx::widen_pair(ptx::load(reinterpret_cast<const u32*>(worker.operand(id, row)) + pair));
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    worker.await_inputs();
    for (u32 row = worker.warp; row < worker.rows(); row += kWorkerWarps) {
      worker.for_each_index(tile.begin / 2, tile.end / 2, [&](u32 pair) {
        const float2 a = load_or_zero(worker, Op::input, row, pair);
        const float2 b = load_or_zero(worker, Op::residual, row, pair);
        worker.write(reinterpret_cast<u32*>(worker.operand(Op::output, row)) + pair,
                     ptx::narrow_pair(a.x + b.x, a.y + b.y));
      });
    }
  }
};

}  // namespace mpk
