// Tensor-parallel ranks write into each other's memory. No rank reads another's, so every poll
// stays on its own GPU.
//
// A rank pushes its piece of a collective into the same polled buffer of every rank. Within an
// iteration that needs no fence (see polling.cuh). A barrier across the ranks separates iterations,
// so that a fast rank cannot push into a buffer which a slow one has yet to read or reset.
#pragma once

#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "runtime/wait.cuh"

namespace mpk {

// The result is the place in that rank's memory which `own` is in this rank's.
template <class T>
__device__ T* at_rank(const Launch& launch, u32 rank, T* own) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(own) + launch.peers.offsets[rank]);
}

template <class T>
__device__ void push(const Launch& launch, T* own, T value) {
#pragma unroll 1
  for (u32 rank = 0; rank < kRanks; ++rank) ptx::store_system(at_rank(launch, rank, own), value);
}

// Every rank holds one flag for each rank. Lane i sets this rank's flag in the memory of rank i.
__device__ inline void signal_peers(const Launch& launch, u32* flags, u32 value, u32 lane) {
  u32* own_flag = flags + launch.peers.rank * kCounterStride;
  if (lane < kRanks) ptx::store_release_system(at_rank(launch, lane, own_flag), value);
}

// The warp repeats `late_rank` until it returns kNone in every lane.
template <class LateRank>
__device__ void await_peers(const Launch& launch, u32 task, LateRank late_rank) {
#pragma unroll 1
  for (Timeout<kPeerWait> timeout;; timeout.tick()) {
    const u32 rank = __reduce_min_sync(kAllLanes, late_rank());
    if (rank == kNone) return;
    if (timeout.has_expired(launch)) give_up<kPeerWait>(launch.faults, task, rank);
  }
}

// This is the barrier across ranks. Each scheduler warp calls it once it has acquired the end of
// its rank's last iteration, and the first SM's release passes that on. Past the barrier, every
// rank's reads and sentinel resets therefore precede this SM's pushes.
__device__ inline void meet_peers(const Launch& launch, u32 epoch, u32 lane) {
  u32* arrivals = launch.peers.arrivals;
  if (blockIdx.x == 0) signal_peers(launch, arrivals, epoch, lane);
  await_peers(launch, kNone, [&] {
    if (lane >= kRanks) return kNone;
    const u32 reached = ptx::load_acquire_system(arrivals + lane * kCounterStride);
    return is_behind(reached, epoch) ? lane : kNone;
  });
}

}  // namespace mpk

#if MPK_RANKS > 1
// One warp runs this when the ranks connect. It signals as the barrier does, but waits for nothing,
// so the hosts can find out whether stores reach the peers before a megakernel depends on it.
extern "C" __global__ void probe_peers(const __grid_constant__ mpk::Launch launch) {
  mpk::signal_peers(launch, launch.peers.probes, 1, threadIdx.x);
}
#endif
