// The kernel is warp-specialised. Every warp but the scheduler is a Role: it walks its SM's task
// queue, and runs its own part of each task's body. This base holds what all of them need.
#pragma once

#include "ptx/math.cuh"
#include "runtime/polling.cuh"
#include "runtime/shared.cuh"
#include "runtime/wait.cuh"

namespace mpk {

// An optional operand has this id if the operator lacks it.
constexpr int kAbsent = -1;

// With setmaxnreg, the other warps give the workers some of their registers.
constexpr int kWorkerRegisters = MPK_WORKER_REGISTERS;
constexpr int kHelperRegisters = MPK_HELPER_REGISTERS;
constexpr bool kMovesRegisters = kWorkerRegisters > kHelperRegisters;

// Polls compete with the writes that they wait for, so a pause between them can be faster.
constexpr u32 kPollPauseNs = MPK_POLL_PAUSE_NS;

struct Role {
  const Launch& launch;
  Shared& shared;
  PackedPipelineState<kTaskQueueSize> task_queue{};
  PipelineState<kStages> ring{};
  PackedPipelineState<kItemQueueSize> item_queue{};
  u32 lane = 0;
  PackedPipelineState<kInputQueueSize> input_queue{};

  __device__ QueuedTask& current() const { return shared.tasks[task_queue.index()]; }
  __device__ Tile tile() const { return current().task.tile; }
  __device__ u32 body() const { return current().task.body; }
  __device__ Arguments arguments() const { return current().task.arguments; }
  __device__ u32 rows() const { return launch.step.rows; }
  __device__ u32 request_of(u32 row) const {
    return kMaxQueries == 1 ? row : shared.siblings[row].request;
  }

  // An operand's id is a constant such as Op::input.
  __device__ bool has(int id) const { return id != kAbsent && current().operands[id].address; }
  __device__ i64 stride(int id, int axis) const { return current().operands[id].strides[axis]; }

  // The result is the address of operand[index]. For an activation, the index is a row.
  template <class T = Half>
  __device__ T* operand(int id, i64 index = 0) const {
    return reinterpret_cast<T*>(current().operands[id].address) + index * stride(id, 0);
  }

  template <class T>
  __device__ T& scratch() const {
    static_assert(sizeof(T) <= kScratchBytes);
    return *reinterpret_cast<T*>(shared.scratch);
  }

  __device__ void begin_task() {
    await_barrier<kQueueWait>(launch, current().full, task_queue.phase());
    lane = ptx::lane();
    jitter();
  }

  __device__ void end_task() {
    jitter();
    arrive_as_warp(current().empty);
    task_queue.advance();
  }

  // The warp repeats `attempt` until it returns true in every lane, which means that it loaded no
  // sentinel. Nothing else may have waited for the producers of a body that polls, so such a body
  // must read every activation in this way.
  template <class Attempt>
  __device__ void poll(Attempt attempt) const {
#pragma unroll 1
    for (Timeout<kEventWait> timeout; !__all_sync(kAllLanes, attempt()); timeout.tick()) {
      if (timeout.has_expired(launch))
        give_up<kEventWait>(launch.faults, current().index, current().task.wait_event);
      if constexpr (kPollPauseNs > 0) __nanosleep(kPollPauseNs);
    }
  }

  __device__ QueuedItem& current_item() const { return shared.items[item_queue.index()]; }
  __device__ Choice* choices() const { return shared.choices[item_queue.index()]; }

  // The warp visits each item that the dispatcher gives this SM for the current task.
  template <class Visit>
  __device__ void for_each_item(Visit visit, bool is_loader = false) {
    for (bool has_more = true; has_more; item_queue.advance()) {
      QueuedItem& entry = current_item();
      await_barrier<kQueueWait>(launch, entry.full, item_queue.phase());
      const Item item = entry.item;
      has_more = item.row != kNone;
      if (has_more) visit(item);
      if (is_loader) arrive_as_warp(entry.issued);
      arrive_as_warp(entry.empty);
    }
  }

  __device__ void arrive_as_warp(ptx::Barrier& barrier, bool arrives = true) const {
    __syncwarp();
    barrier.arrive_if(arrives && lane == 0);
  }
};

}  // namespace mpk
