// The scheduler warp is the task queue's producer. It enqueues its SM's tasks a queue's length
// early, starts each one when its event fires, and signals events when it has finished. A burst
// walks the same tasks once an iteration. The queue runs on from one iteration into the next, so
// the weights never stop streaming.
//
// A counted event makes data visible by this chain of releases and acquires:
//
//     producer's SM   a worker stores, and arrives at the task's `empty` barrier
//                     the scheduler waits there, and increments the event's counter (release)
//     consumer's SM   the scheduler polls the counter (acquire), and arrives at `ready`
//                     a worker waits there, and loads
//
// The other events need nothing here, since their consumers poll the data (see polling.cuh).
#pragma once

#include "ptx/copy.cuh"
#include "ptx/math.cuh"
#include "runtime/feeder.cuh"
#include "runtime/peers.cuh"
#include "runtime/shared.cuh"

namespace mpk {

struct Scheduler {
  const Launch& launch;
  Shared& shared;
  const u32 first_task;  // This SM runs tasks [first_task, first_task + num_tasks).
  const u32 num_tasks;
  const u32 iterations;
  const u32 lane = ptx::lane();
  Feeder feeder{{launch, shared}};

  // A wide kernel calls `feed(feeder)` for each task.
  template <class Feed>
  __device__ void run(Feed feed) {
    if (num_tasks == 0) return;
    // The epoch counts iterations over all launches. Counters are never reset, so a wait is for the
    // epoch times the event's count.
    u32 epoch = launch.epochs[blockIdx.x];
    if (lane < kTaskQueueSize - 1) enqueue(lane);
    for (u32 iteration = 0; iteration < iterations; ++iteration) {
      if (iteration) advance_rows(iteration, epoch);
      if constexpr (kRanks > 1) meet_peers(launch, epoch + 1, lane);
      __syncwarp();
      if (lane == 0) shared.rows_ready.arrive();
      ++epoch;
      for (u32 i = 0; i < num_tasks; ++i) run_task(iteration * num_tasks + i, epoch, feed);
    }
    __syncwarp();
    if (lane == 0) launch.epochs[blockIdx.x] = epoch;
  }

 private:
  // A serial number counts this SM's tasks through the whole launch. The entry needs no wait: its
  // last task was kTaskQueueSize earlier, and run_task has seen that one finish.
  __device__ void enqueue(u32 serial) {
    if (serial >= iterations * num_tasks) return;
    QueuedTask& entry = shared.tasks[serial % kTaskQueueSize];
    const u32 index = first_task + serial % num_tasks;
    entry.index = index;
    const Task task = launch.tasks[index];
    entry.task = task;
    entry.iteration = serial / num_tasks;
    const Binding* operands = launch.bindings + task.op * kOperandSlots;
    ptx::load_and_arrive<sizeof(entry.operands)>(entry.operands, operands, entry.full);
  }

  // Every task of an iteration precedes its end event. After that event the iteration's tokens and
  // KV are visible, all buffers are free, and no warp of this SM still reads the old rows.
  // A lane advances a row, unless a round's last boundary has done so.
  __device__ void advance_rows(u32 iteration, u32 previous_epoch) {
    const Step& step = launch.step;
    for_each_row_block(step.rows, [&](u32 first_row) {
      const u32 row = first_row + lane;
      const bool has_row = kDrafts == 0 && row < step.rows;
      const Row next = has_row ? advanced_row(step, row, shared.rows[row], iteration) : idle_row();
      await_event(launch, launch.end_event, launch.end_count * previous_epoch, kNone);
      if (has_row) shared.rows[row] = with_sampled_token(step, row, next, iteration);
    });
  }

  template <class Feed>
  __device__ void run_task(u32 serial, u32 epoch, Feed feed) {
    // Wait for the task's event, and let the workers start.
    __syncwarp();
    QueuedTask& entry = shared.tasks[serial % kTaskQueueSize];
    const Task task = entry.task;
    if constexpr (kWideSteps) {
      feeder.task_queue = {serial};
      feeder.epoch = epoch;
      feeder.begin_task();
      feed(feeder);
    } else {
      Feeder::start(launch, entry, task, epoch, lane);
    }

    // Read the program while the workers are busy: the events to signal, and a later task.
    const u32* signals = launch.signals + task.first_signal;
    u32 event = lane < task.signal_count ? signals[lane] : kNone;
    if (lane == 0) enqueue(serial + kTaskQueueSize - 1);
    __syncwarp();

    // Wait for the task to finish, and signal its counted events, which come first in its list.
    await_barrier<kQueueWait>(launch, entry.empty, serial / kTaskQueueSize % 2);
    jitter();
    for (u32 next = lane + 32; event < launch.counted_events; next += 32) {
      ptx::increment_release(launch.counters + event * kCounterStride);
      event = next < task.signal_count ? signals[next] : kNone;
    }
  }
};

}  // namespace mpk
