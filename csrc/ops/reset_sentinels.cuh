// ResetSentinels fills the batch's rows of the polled buffers with the sentinel, so that the next
// iteration can tell what has been written (see runtime/polling.cuh).
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct ResetSentinels : Body {
  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    worker.await_inputs();
    for (u32 row = 0; row < worker.rows(); ++row) {
      Half* output = worker.operand(Op::output, row);
      worker.for_each_index<8, kWorkerWarps>(tile.begin, tile.end, [&](u32 column) {
        ptx::store(reinterpret_cast<uint4*>(output + column),
                   uint4{kSentinelPair, kSentinelPair, kSentinelPair, kSentinelPair});
      });
    }
  }
};

}  // namespace mpk
