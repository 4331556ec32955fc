// The scheduler warp. It announces its SM's tasks a queue's length early, starts each one when
// its event fires, and signals for it when it has finished. A burst walks the same tasks once a
// iteration, and announcements run on from one iteration into the next, so weights never stop
// streaming.
//
// A counted event makes data visible by one chain: a worker's stores, its arrival on `finished`,
// this warp's releasing increment, another scheduler's acquiring poll, its arrival on `ready`, the
// reads. The other events need nothing here, since their waiters poll (see polling.cuh).
#pragma once

#include "ptx/copy.cuh"
#include "ptx/math.cuh"
#include "runtime/peers.cuh"
#include "runtime/shared.cuh"

namespace mpk {

struct Scheduler {
  const Launch& launch;
  Shared& shared;
  const u32 first, count, iterations;  // this SM's tasks are [first, first + count)
  const u32 lane = ptx::lane();

  __device__ void run() {
    if (count == 0) return;
    u32 epoch = launch.epochs[blockIdx.x];
    if (lane < kQueueDepth - 1) announce(lane);
    for (u32 iteration = 0; iteration < iterations; ++iteration) {
      if (iteration) advance_rows(iteration, epoch);
      if constexpr (kRanks > 1) meet_peers(launch, epoch + 1, lane);
      __syncwarp();
      if (lane == 0) shared.rows_ready.arrive();
      ++epoch;
      for (u32 i = 0; i < count; ++i) dispatch(iteration * count + i, epoch);
    }
    __syncwarp();
    if (lane == 0) launch.epochs[blockIdx.x] = epoch;
  }

 private:
  // `nth` counts this SM's tasks through the whole launch.
  __device__ void announce(u32 nth) {
    if (nth >= iterations * count) return;
    QueuedTask& entry = shared.queue[nth % kQueueDepth];
    const Task task = launch.tasks[entry.index = first + nth % count];
    entry.task = task;
    entry.iteration = nth / count;
    entry.announced.arrive_expecting(sizeof(entry.operands));
    ptx::copy_bulk(entry.operands, launch.bindings + task.op * kMaxOperands, sizeof(entry.operands),
                   entry.announced);
  }

  // Every task of the last iteration precedes its end event. Past it, that iteration's tokens and
  // KV are visible, all buffers are free, and no warp of this block still reads the old rows.
  __device__ void advance_rows(u32 iteration, u32 last_epoch) {
    const bool has_row = lane < launch.step.rows;
    const Row next =
        has_row ? next_iteration(launch.step, lane, shared.rows[lane], iteration) : idle_row();
    await_event(launch, launch.end_event, launch.end_count * last_epoch, kNone);
    if (has_row) shared.rows[lane] = with_token(launch.step, lane, next, iteration);
  }

  __device__ void dispatch(u32 nth, u32 epoch) {
    __syncwarp();
    QueuedTask& entry = shared.queue[nth % kQueueDepth];
    const Task task = entry.task;
    if (task.wait_event < launch.counted_events)
      await_event(launch, task.wait_event, task.wait_count * epoch, entry.index);
    if (lane == 0) entry.ready.arrive();

    // Everything that reads the program happens here, while the workers are busy.
    const u32* signals = launch.signals + task.first_signal;
    u32 event = lane < task.signal_count ? signals[lane] : kNone;
    if (lane == 0) announce(nth + kQueueDepth - 1);
    __syncwarp();

    await_barrier<kQueueWait>(launch, entry.finished, nth / kQueueDepth % 2);
    jitter();
    for (u32 next = lane + 32; event < launch.counted_events; next += 32) {
      ptx::increment_release(launch.counters + event * kCounterStride);
      event = next < task.signal_count ? signals[next] : kNone;
    }
  }
};

}  // namespace mpk
