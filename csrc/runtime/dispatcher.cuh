// The dispatcher warp is the item queue's producer. It cuts a task whose work is known only at run
// time into items, and gives this SM's share of them to the loader and the workers.
#pragma once

#include "runtime/role.cuh"

namespace mpk {

struct Dispatcher : Role {
  // After this wait the rows are this iteration's, and the previous iteration's KV is visible, also
  // to the warps that are given an item. A body that calls it must do so in every iteration.
  __device__ void await_rows() {
    await_barrier<kQueueWait>(launch, shared.rows_ready, current().iteration % 2);
  }

  // A body calls this before it polls an activation. The sentinels are reset before the rows are
  // ready, so a poll cannot see the previous iteration's values.
  __device__ void await_inputs() {
    await_rows();
    if (current().task.wait_event < launch.counted_events)
      await_barrier<kQueueWait>(launch, current().ready, task_queue.phase());
  }

  // These two only pace a prefetch. The first waits until the workers may start the SM's previous
  // task, and the second until all have left the item that came so many before the next one.
  __device__ void await_start_of_previous_task() {
    if (task_queue.count == 0) return;
    const PackedPipelineState<kTaskQueueSize> previous{task_queue.count - 1};
    await_barrier<kQueueWait>(launch, shared.tasks[previous.index()].ready, previous.phase());
  }

  __device__ void await_end_of_item(u32 age) {
    const PackedPipelineState<kItemQueueSize> earlier{item_queue.count - age};
    await_barrier<kQueueWait>(launch, shared.items[earlier.index()].empty, earlier.phase());
  }

  // The parts of a tile share a pool of `count` items, which are numbered longest first. Every part
  // must pass the same `count` and `is_ragged`. `describe(index, kv_block)` returns an item, and
  // sets this lane's entry of QueuedItem::kv_blocks.
  //
  // If the items are of like length, each part takes an even run of them. Otherwise the schedule is
  // dynamic: a part starts with the item of its own number, and claims another from the pool's
  // atomic counter whenever its loader runs out of work. A task may share several lists in turn,
  // each by a `counter` of its own.
  template <class Describe>
  __device__ void share_pool(u32 count, bool is_ragged, u32 counter, Describe describe) {
    const u32 part = tile().part;
    const u32 parts = tile().parts;
    const bool is_dynamic = is_ragged && count > parts;
    const u32 per_part = count / parts;
    const u32 remainder = count % parts;
    u32 index = is_dynamic ? part : part * per_part + min(part, remainder);
    const u32 end = is_dynamic ? count : index + per_part + (part < remainder);
    while (index < end) {
      const auto entry = item_queue;
      int kv_block;
      const Item item = describe(index, kv_block);
      enqueue(item, kv_block);
      if (is_dynamic)
        await_barrier<kQueueWait>(launch, shared.items[entry.index()].issued, entry.phase());
      index = is_dynamic ? claim(parts, count, counter) : index + 1;
    }
  }

  // After this wait, the next item's choices may be written.
  __device__ QueuedItem& acquire_entry() {
    QueuedItem& entry = current_item();
    await_barrier<kQueueWait>(launch, entry.empty, item_queue.phase() ^ 1);
    return entry;
  }

  __device__ void enqueue(const Item& item, int kv_block = 0) {
    QueuedItem& entry = acquire_entry();
    entry.kv_blocks[lane] = kv_block;
    if (lane == 0) entry.item = item;
    arrive_as_warp(entry.full);
    item_queue.advance();
  }

  // The consumers leave for_each_item when they come to this entry.
  __device__ void end_items() { enqueue({kNone}); }

  // After this wait, what the workers wrote before they came to that entry is visible.
  __device__ void end_items_and_wait() {
    const auto entry = item_queue;
    end_items();
    await_barrier<kQueueWait>(launch, shared.items[entry.index()].empty, entry.phase());
  }

 private:
  // Each part claims until it gets an index past the end. That makes `count` claims an iteration,
  // so the counter wraps to 0 with the last of them, and needs no reset.
  __device__ u32 claim(u32 parts, u32 count, u32 counter) const {
    u32 index = parts;
    if (lane == 0) {
      index += atomicInc(launch.pools + current().task.pool * kCounterStride + counter, count - 1);
      if (index < count) atomicAdd(launch.claims, 1);
    }
    return ptx::uniform(__shfl_sync(kAllLanes, index, 0));
  }
};

}  // namespace mpk
