// What ranks do to each other's memory. They only write there, so every poll stays on its own GPU.
//
// A piece of a collective is pushed into the same polled buffer of every rank. Within an iteration
// that needs no fence (see polling.cuh). Between iterations the ranks meet, so that a fast one
// cannot push into a buffer which a slow one has yet to read or reset.
#pragma once

#include "ptx/math.cuh"
#include "ptx/system.cuh"
#include "runtime/wait.cuh"

namespace mpk {

template <class T>
__device__ T* at_rank(const Launch& launch, u32 rank, T* own) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(own) + launch.peers.offsets[rank]);
}

template <class T>
__device__ void push(const Launch& launch, T* own, T value) {
#pragma unroll 1
  for (u32 rank = 0; rank < kRanks; ++rank) ptx::store_system(at_rank(launch, rank, own), value);
}

// Repeats `late_rank` until it gives kNone in every lane.
template <u32 kPolls, class LateRank>
__device__ void await_peers(const Launch& launch, u32 task, LateRank late_rank) {
#pragma unroll 1
  for (u32 polls = 0, rank; (rank = __reduce_min_sync(kAllLanes, late_rank())) != kNone; ++polls)
    if (polls == kPolls) give_up(launch.fault, kPeerWait, task, rank);
}

// For a scheduler warp that has acquired the end of its rank's last iteration. The first block's
// release passes that on, so past this, every rank's reads and reset precede this SM's pushes.
__device__ inline void meet_peers(const Launch& launch, u32 epoch, u32 lane) {
  u32* arrivals = launch.peers.arrivals;
  if (blockIdx.x == 0 && lane < kRanks)
    ptx::store_release_system(at_rank(launch, lane, arrivals + launch.peers.rank * kCounterStride),
                              epoch);
  await_peers<kSkewPolls>(launch, kNone, [&] {
    const u32 reached =
        lane < kRanks ? ptx::load_acquire_system(arrivals + lane * kCounterStride) : epoch;
    return static_cast<int>(reached - epoch) < 0 ? lane : kNone;
  });
}

}  // namespace mpk
