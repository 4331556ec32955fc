// Embedding computes output[row] = scale * table[the row's token], for the tile's columns.
//
// Under tensor parallelism a rank holds kShard tokens of the table, from the one that the task's
// argument gives. It writes zeros for the others, and an all-reduce follows.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Embedding : Body {
  static __device__ uint4 scaled(const Worker& worker, uint4 pairs) {
    if constexpr (Op::factor == kAbsent && Op::kScale == 1) {
      return pairs;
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

  // A warp takes a row, and a lane takes eight columns at a time.
  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    worker.await_inputs();
    for (u32 row = worker.warp; row < worker.rows(); row += kWorkerWarps) {
      const int entry = worker.shared.rows[row].token - (Op::kShard ? worker.arguments().size : 0);
      const bool is_held = !Op::kShard || static_cast<u32>(entry) < Op::kShard;
      const Half* table = worker.operand(Op::table, entry);
      Half* output = worker.operand(Op::output, row);
      worker.for_each_index<8>(tile.begin, tile.end, [&](u32 column) {
        uint4* to = reinterpret_cast<uint4*>(output + column);
        uint4 pairs{};
        if (is_held)
          pairs = scaled(worker, ptx::load(reinterpret_cast<const uint4*>(table + column)));
        worker.write(to, pairs, Op::kPushes);
      });
    }
  }
};

}  // namespace mpk
