// Two m-blocks take turns in a main loop, and trade accumulators so that they share one copy of its
// code. Without setmaxnreg the registers cannot hold both. The idle one's tiles are then parked in
// the scratch space, which only the epilogue needs.
#pragma once

#include "gemm/mainloop.cuh"

namespace mpk {

constexpr bool kParksIdleTiles = !kMovesRegisters && kRowLimit > BLOCK_M;

__device__ inline float4& parked_tile(const Worker& worker, int t) {
  // Every kernel compiles this, and a small scratch space could not hold all the tiles.
  using Parked = float4[kWorkerWarps][kParksIdleTiles ? kMmaTiles : 1][32];
  return worker.scratch<Parked>()[worker.warp][t][worker.lane];
}

__device__ inline void unpark(const Worker& worker, int t, Accumulators& into) {
  const float4 tile = parked_tile(worker, t);
  memcpy(into.c[t], &tile, sizeof(tile));
}

// All workers call this before the first turn.
__device__ inline void begin_turns(const Worker& worker) {
  if constexpr (kParksIdleTiles) {
    worker.sync();  // The old partials have been read.
#pragma unroll
    for (int t = 0; t < kMmaTiles; ++t) parked_tile(worker, t) = {};
  }
}

__device__ inline void take_turns(const Worker& worker, Accumulators& acc, Accumulators& idle) {
  if constexpr (kParksIdleTiles) {
#pragma unroll
    for (int t = 0; t < kMmaTiles; ++t) {
      const float4 tile{acc.c[t][0], acc.c[t][1], acc.c[t][2], acc.c[t][3]};
      unpark(worker, t, acc);
      parked_tile(worker, t) = tile;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) swap(acc.squares[i], idle.squares[i]);
  } else {
    swap(acc, idle);
  }
}

// All workers call this after the last turn. Only then does `idle` hold its sums.
__device__ inline void end_turns(const Worker& worker, Accumulators& idle) {
  if constexpr (kParksIdleTiles) {
#pragma unroll
    for (int t = 0; t < kMmaTiles; ++t) unpark(worker, t, idle);
    worker.sync();  // The scratch space is free for the partials.
  }
}

}  // namespace mpk
