// The scheduler warp would idle while a task runs, and is the first to know that its inputs are
// written. In a wide kernel it therefore runs a body's feed(), which brings activations into the
// scratch space. The input queue holds only the barriers, and the body decides the places.
#pragma once

#include "ptx/copy.cuh"
#include "runtime/role.cuh"

namespace mpk {

struct Feeder : Role {
  u32 epoch = 0;

  // A body calls this once. It waits for the task's event, and lets the workers start.
  __device__ void start_task() const { start(launch, current(), current().task, epoch, lane); }

  // This is also how the scheduler of any other kernel starts a task.
  static __device__ void start(const Launch& launch, QueuedTask& entry, const Task& task, u32 epoch,
                               u32 lane) {
    if (task.wait_event < launch.counted_events)
      await_event(launch, task.wait_event, task.wait_count * epoch, entry.index);
    if (lane == 0) entry.ready.arrive();
  }

  // This waits until the workers have read what was filled so many times ago.
  __device__ void await_release(u32 age) const {
    const PackedPipelineState<kInputQueueSize> earlier{input_queue.count - age};
    await_barrier<kRingWait>(launch, shared.inputs[earlier.index()].empty, earlier.phase());
  }

  // One lane calls `copy(full)`, whose TMA copies must deliver `bytes`. The workers must have
  // released the entry's previous lap.
  template <class Copy>
  __device__ void fill(u32 bytes, Copy copy) {
    ptx::Barrier& full = shared.inputs[input_queue.index()].full;
    if (ptx::elect_one()) {
      full.arrive_expect_tx(bytes);
      copy(full);
    }
    __syncwarp();
    input_queue.advance();
  }

  // The warp has written the next entry's inputs itself.
  __device__ void hand_over() {
    arrive_as_warp(shared.inputs[input_queue.index()].full);
    input_queue.advance();
  }

  // The feeder must leave every item, so a body that has items and feeds nothing calls this.
  __device__ void start_task_with_items() {
    start_task();
    for_each_item([](const Item&) {});
  }
};

}  // namespace mpk
