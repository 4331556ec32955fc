// What a task body sees. Its load() runs on the Loader and its run() on each Worker. Both walk
// the same sequence of ring stages, the loader as far ahead as the ring allows.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/math.cuh"
#include "runtime/peers.cuh"
#include "runtime/polling.cuh"
#include "runtime/shared.cuh"
#include "runtime/trace.cuh"
#include "runtime/wait.cuh"

namespace mpk {

// The slot of an optional operand that the operator does not have.
constexpr int kAbsent = -1;

// Polls compete with the writes that they wait for, so fewer of them can be faster.
constexpr u32 kPollPauseNs = MPK_POLL_PAUSE_NS;

struct Role {
  const Launch& launch;
  Shared& shared;
  Counter<kQueueDepth> queue{};
  Cursor<kStages> ring{};
  Counter<kItemDepth> items{};
  u32 lane = 0;

  __device__ QueuedTask& current() const { return shared.queue[queue.index()]; }
  __device__ Tile tile() const { return current().task.tile; }
  __device__ u32 body() const { return current().task.body; }
  __device__ Arguments arguments() const { return current().task.arguments; }
  __device__ bool has(int slot) const {
    return slot != kAbsent && current().operands[slot].address;
  }
  __device__ u32 rows() const { return launch.step.rows; }
  __device__ i64 stride(int slot, int axis) const { return current().operands[slot].strides[axis]; }

  // The start of an operand's row.
  template <class T = Half>
  __device__ T* operand(int slot, i64 row = 0) const {
    return reinterpret_cast<T*>(current().operands[slot].address) + row * stride(slot, 0);
  }

  __device__ void begin_task() {
    await_barrier<kQueueWait>(launch, current().announced, queue.parity());
    lane = ptx::lane();
    jitter();
  }

  __device__ void end_task() {
    jitter();
    arrive_as_warp(current().finished);
    queue.advance();
  }

  // Repeats `attempt` until it finds its inputs written, in every lane. The event of a body that
  // polls may not be counted, so it must read every activation this way.
  template <class Attempt>
  __device__ void poll(Attempt attempt) const {
#pragma unroll 1
    for (u32 polls = 0; !__all_sync(kAllLanes, attempt()); ++polls) {
      if (polls == kEventPolls)
        give_up(launch.fault, kEventWait, current().index, current().task.wait_event);
      if constexpr (kPollPauseNs > 0) __nanosleep(kPollPauseNs);
    }
  }

  __device__ Choice* choices() const { return shared.choices[items.index()]; }

  // Visits the items that the dispatcher gives this SM, for a body that has it cut the task.
  template <class Visit>
  __device__ void for_each_item(Visit visit, bool is_loader = false) {
    for (bool more = true; more; items.advance()) {
      QueuedItem& entry = shared.items[items.index()];
      await_barrier<kQueueWait>(launch, entry.given, items.parity());
      const Item item = entry.item;
      if ((more = item.row != kNone)) visit(item);
      if (is_loader) arrive_as_warp(entry.loaded);
      arrive_as_warp(entry.finished);
    }
  }

  __device__ void arrive_as_warp(ptx::Barrier& barrier) const {
    __syncwarp();
    if (lane == 0) barrier.arrive();
  }
};

// It does not wait for a task's event, so it may read only what no task of this iteration writes.
struct Loader : Role {
  // These keep memory busy. More would only queue up ahead of the workers' reads.
  static constexpr int kInFlight = 3;
  Cursor<kStages> landed{kStages - kInFlight, 1};
  u32 issued = 0;

  template <class Visit>
  __device__ void for_each_item(Visit visit) {
    Role::for_each_item(visit, true);
  }

  // Fills a stage with `count` rows of `bytes` each, `pitch` apart. Lane i gives row i.
  __device__ void stream_rows(const void* row, u32 count, u32 bytes, u32 pitch) {
    char* stage = await_free_stage();
    ptx::Barrier& filled = shared.filled[ring.index];
    ptx::fence_async_proxy();  // the stage was last read, and maybe gathered, without that proxy
    if (lane == 0) filled.arrive_expecting(count * bytes);
    __syncwarp();
    if (lane < count) ptx::stream_bulk(stage + lane * pitch, row, bytes, filled);
    ring.advance();
  }

  // Fills a stage by the ptx::copy_16 calls that `copy` makes, for pieces too small for bulk
  // copies.
  template <class Copy>
  __device__ void gather(Copy copy) {
    copy(await_free_stage());
    shared.filled[ring.index].hold_for_copies();
    arrive_as_warp(shared.filled[ring.index]);
    ring.advance();
  }

 private:
  // A fresh barrier counts as having passed the lap before the first.
  __device__ char* await_free_stage() {
    await_barrier<kRingWait>(launch, shared.drained[ring.index], ring.parity ^ 1);
    await_barrier<kRingWait>(launch, shared.filled[landed.index], landed.parity);
    landed.advance();
    if (kLookahead) shared.issued = ++issued;
    return shared.stages[ring.index];
  }
};

struct Worker : Role {
  u32 warp;
  mutable Trace trace{};

  __device__ Span* span() const { return launch.spans + current().index * kWorkerWarps + warp; }

  static __device__ void sync() { ptx::sync_first_threads<kWorkerWarps * 32>(); }

  // A body calls this once, before it touches the rows, an activation or the scratch space.
  __device__ void await_inputs() {
    const Stopwatch waiting(trace.dependency_cycles);
    await_barrier<kQueueWait>(launch, current().ready, queue.parity());
  }

  // For a body whose first item waits for an input.
  __device__ void await_item() const {
    const Stopwatch waiting(trace.dependency_cycles);
    await_barrier<kQueueWait>(launch, shared.items[items.index()].given, items.parity());
  }

  template <class Attempt>
  __device__ void poll(Attempt attempt) const {
    const Stopwatch waiting(trace.dependency_cycles);
    Role::poll(attempt);
  }

  // Every warp awaits and releases every stage, so none can be a whole lap from its barriers.
  __device__ const char* await_stage() {
    const Stopwatch waiting(trace.data_cycles);
    await_barrier<kRingWait>(launch, shared.filled[ring.index], ring.parity);
    return shared.stages[ring.index];
  }

  // An arrival alone can overtake this warp's reads, and the next bulk copy would then race them.
  // So it is made to depend on `bits`, which must depend on every one of those reads. A fence
  // would also wait for the inputs that are being fetched.
  __device__ void release_stage_after(u32 bits) const {
    arrive_as_warp(shared.drained[ring.index + (bits & launch.zero)]);
  }

  template <class T>
  __device__ void write(T* output, T value, bool pushes) const {
    pushes ? push(launch, output, value) : ptx::store(output, value);
  }

  template <class T>
  __device__ T& scratch() const {
    static_assert(sizeof(T) <= kScratchBytes);
    return *reinterpret_cast<T*>(shared.scratch);
  }
};

}  // namespace mpk
