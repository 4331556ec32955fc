// Every wait of the kernel is bounded. One that runs out records what it waited for, and traps.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/clock.cuh"
#include "ptx/memory.cuh"
#include "ptx/registers.cuh"

namespace mpk {

constexpr int kRanks = MPK_RANKS;

// A wait's loop calls tick() after each failed poll. The time for which a process was paused never
// counts, so such a process carries on.
//
// On one GPU a tick is a poll, and 2^22 polls of global memory take a second or two.
//
// With several ranks, any wait may be held up by a late peer, and the engine says how late one may
// be. A tick is then a flip of one bit of the GPU's clock. The count's low bit remembers that bit,
// so a wait needs one register, and a pause of any length adds at most one tick.
//
// A late peer makes an event late, and a late event stalls an SM. Each of those waits outlasts
// its cause, so that the cause is what gets reported.
template <Wait kWait>
class Timeout {
 public:
  __device__ void tick() {
    if constexpr (kRanks == 1)
      ++ticks;
    else
      ticks += (ticks ^ ptx::nanoseconds_low() / kTickNanoseconds) % 2;
  }

  __device__ bool has_expired(const Launch& launch) const {
    if constexpr (kRanks == 1)
      return ticks == (kWait == kEventWait ? 1u << 22 : 1u << 29);
    else
      return ticks > launch.peers.timeout_ticks + grace_ticks();
  }

 private:
  static constexpr u32 kHalfSecond = 500'000'000 / kTickNanoseconds;

  static constexpr u32 grace_ticks() {
    if (kWait == kPeerWait) return 0;
    return kWait == kEventWait ? kHalfSecond : 2 * kHalfSecond;
  }

  u32 ticks = 0;
};

// Stress tests define MPK_JITTER, and a warp then sleeps here once in 2^MPK_JITTER times.
__device__ inline void jitter() {
#ifdef MPK_JITTER
  const u32 noise = __shfl_sync(0xffffffff, (ptx::cycles() + blockIdx.x) * 0x9e3779b1, 0);
  if (noise >> (32 - MPK_JITTER) == 0) __nanosleep(noise >> 4 & 0x3fff);
#endif
}

// The trap fails the stream, so nothing that this step computed can be read. A busy driver lets the
// other SMs run on until their waits expire too, so each kind of wait has a record of its own.
template <Wait kWait>
__device__ void give_up(Fault* faults, u32 task = kNone, u32 event = kNone) {
  ptx::store_to_host<kWait * sizeof(Fault)>(faults, {kWait, blockIdx.x, task, event});
  ptx::trap();
}

// The warp waits until another warp of this SM has made the condition hold.
template <Wait kWait, class Condition>
__device__ void await_locally(const Launch& launch, Condition holds) {
#pragma unroll 1
  for (Timeout<kWait> timeout; !holds(); timeout.tick())
    if (timeout.has_expired(launch)) give_up<kWait>(launch.faults);
}

// The whole warp must call this. The vote shows the compiler that the warp stays converged.
template <Wait kWait>
__device__ void await_barrier(const Launch& launch, ptx::Barrier& barrier, u32 phase) {
  await_locally<kWait>(launch, [&] { return __all_sync(0xffffffff, barrier.try_wait(phase)); });
}

// Counters only grow, and may wrap around. The signed difference stays right when they do.
__device__ inline bool is_behind(u32 counter, u32 target) {
  return static_cast<int>(counter - target) < 0;
}

__device__ inline void await_event(const Launch& launch, u32 event, u32 count, u32 task) {
  const u32* counter = launch.counters + event * kCounterStride;
#pragma unroll 1
  for (Timeout<kEventWait> timeout; is_behind(ptx::load_acquire(counter), count); timeout.tick())
    if (timeout.has_expired(launch)) give_up<kEventWait>(launch.faults, task, event);
}

}  // namespace mpk
