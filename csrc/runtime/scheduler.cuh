// The scheduler warp. It announces its SM's tasks a queue's length early, starts each one when
// its event fires, and signals for it when it has finished.
//
// Visibility follows one chain: a worker's stores, its arrival on `finished`, this warp's
// releasing increment, another scheduler's acquiring poll, its arrival on `ready`, the reads.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/math.cuh"
#include "runtime/shared.cuh"
#include "runtime/wait.cuh"

namespace mpk {

__device__ inline void announce(const Launch& launch, u32 index, QueuedTask& entry) {
  const Task task = launch.tasks[index];
  entry.task = task;
  entry.announced.arrive_expecting(sizeof(entry.operands));
  ptx::copy_bulk(entry.operands, launch.bindings + task.op * kMaxOperands, sizeof(entry.operands),
                 entry.announced);
}

__device__ inline void schedule(const Launch& launch, Shared& shared, u32 first, u32 end) {
  const u32 lane = ptx::lane();
  const u32 epoch = launch.epochs[blockIdx.x] + 1;
  if (lane < kQueueDepth - 1 && first + lane < end)
    announce(launch, first + lane, shared.queue[lane]);

  Cursor<kQueueDepth> queue;
  for (u32 index = first; index < end; ++index, queue.advance()) {
    __syncwarp();
    QueuedTask& entry = shared.queue[queue.index];
    const Task task = entry.task;
    if (task.wait_event != kNone)
      await_event(launch, task.wait_event, task.wait_count * epoch, index);
    if (lane == 0) entry.ready.arrive();

    // Everything that reads the program happens here, while the workers are busy.
    const u32* signals = launch.signals + task.first_signal;
    u32 event = lane < task.signal_count ? signals[lane] : kNone;
    if (const u32 later = index + kQueueDepth - 1; lane == 0 && later < end)
      announce(launch, later, shared.queue[(later - first) % kQueueDepth]);
    __syncwarp();

    await_barrier<kQueueWait>(launch, entry.finished, queue.parity);
    for (u32 next = lane + 32; event != kNone; next += 32) {
      ptx::increment_release(launch.counters + event * kCounterStride);
      event = next < task.signal_count ? signals[next] : kNone;
    }
  }
  __syncwarp();
  if (lane == 0) launch.epochs[blockIdx.x] = epoch;
}

}  // namespace mpk
