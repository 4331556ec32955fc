// Every wait of the kernel. Each gives up after a number of polls rather than a length of time,
// so a process that was only paused carries on.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/clock.cuh"

namespace mpk {

constexpr int kRanks = MPK_RANKS;

// 2^22 polls of memory take a second or two. A late peer makes events late, and a late event
// stalls a block, so each of those waits longer than its cause, which is what gets reported.
constexpr u32 kPiecePolls = 1u << 23;
constexpr u32 kEventPolls = kRanks > 1 ? 1u << 26 : 1u << 22;
constexpr u32 kBarrierPolls = kRanks > 1 ? ~0u : 1u << 29;

// Ranks start a launch as far apart as their hosts do.
constexpr u32 kSkewPolls = 1u << 26;

// Stress tests define MPK_JITTER, and a warp then sleeps here once in 2^MPK_JITTER times.
__device__ inline void jitter() {
#ifdef MPK_JITTER
  const u32 noise = __shfl_sync(0xffffffff, (ptx::cycles() + blockIdx.x) * 0x9e3779b1, 0);
  if (noise >> (32 - MPK_JITTER) == 0) __nanosleep(noise >> 4 & 0x3fff);
#endif
}

// The trap fails the stream, so nothing that this step computed can be read.
__device__ inline void give_up(Fault* fault, Wait wait, u32 task = kNone, u32 event = kNone) {
  ptx::store_to_host(fault, {wait, blockIdx.x, task, event});
  __trap();
}

// For what another warp of this block does.
template <Wait kWait, class Condition>
__device__ void await_block(const Launch& launch, Condition holds) {
#pragma unroll 1
  for (u32 polls = 0; !holds(); ++polls)
    if (polls == kBarrierPolls) give_up(launch.fault, kWait);
}

template <Wait kWait>
__device__ void await_barrier(const Launch& launch, ptx::Barrier& barrier, u32 parity) {
  await_block<kWait>(launch, [&] { return barrier.try_wait(parity); });
}

// Counters only grow. The signed difference stays right when they wrap around.
__device__ inline void await_event(const Launch& launch, u32 event, u32 count, u32 task) {
  const u32* counter = launch.counters + event * kCounterStride;
#pragma unroll 1
  for (u32 polls = 0; static_cast<int>(ptx::load_acquire(counter) - count) < 0; ++polls)
    if (polls == kEventPolls) give_up(launch.fault, kEventWait, task, event);
}

}  // namespace mpk
