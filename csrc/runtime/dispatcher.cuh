// The scheduler warp for work that is cut at run time. It walks the SM's queue like any role, and
// hands the items of such a task to the loader and the workers.
//
// The parts of a tile share a pool of items, longest first. If they are of like length, each part
// takes an even run of them. Otherwise it starts with the item of its own number, and the rest are
// claimed from the pool's counter, by whichever SM's loader runs out of work first.
#pragma once

#include "runtime/roles.cuh"

namespace mpk {

struct Dispatcher : Role {
  // Past it the rows are this iteration's, and the last iteration's KV is visible, also to those
  // who are given an item. A body that calls it does so in every iteration.
  __device__ void await_rows() {
    await_barrier<kQueueWait>(launch, shared.rows_ready, current().iteration % 2);
  }

  // Every part of the pool must pass the same `count` and `is_ragged`. `describe` gives an item,
  // and this lane's of the blocks that it starts with.
  template <class Describe>
  __device__ void dispatch(u32 count, bool is_ragged, Describe describe) {
    const u32 part = tile().part, parts = tile().parts;
    const bool claims = is_ragged && count > parts;
    const u32 each = count / parts, longer = count % parts;
    u32 nth = claims ? part : part * each + min(part, longer);
    const u32 end = claims ? count : nth + each + (part < longer);
    while (nth < end) {
      const Counter<kItemDepth> given = items;
      int block;
      const Item item = describe(nth, block);
      give(item, block);
      if (claims)
        await_barrier<kQueueWait>(launch, shared.items[given.index()].loaded, given.parity());
      nth = claims ? claim(parts, count) : nth + 1;
    }
    give({kNone});
  }

  // A body calls this before it polls an activation. The reset precedes the iteration's rows.
  __device__ void await_inputs() {
    await_rows();
    if (current().task.wait_event < launch.counted_events)
      await_barrier<kQueueWait>(launch, current().ready, queue.parity());
  }

  // Past it, the next item's choices may be written.
  __device__ QueuedItem& await_free_entry() {
    QueuedItem& entry = shared.items[items.index()];
    await_barrier<kQueueWait>(launch, entry.finished, items.parity() ^ 1);
    return entry;
  }

  __device__ void give(const Item& item, int block = 0) {
    QueuedItem& entry = await_free_entry();
    entry.blocks[lane] = block;
    if (lane == 0) entry.item = item;
    arrive_as_warp(entry.given);
    items.advance();
  }

 private:
  // Each part claims until it draws a blank. That makes `count` draws an iteration, so the counter
  // wraps to 0 just as the iteration's last one is made.
  __device__ u32 claim(u32 parts, u32 count) const {
    u32 nth = parts;
    if (lane == 0) {
      nth += atomicInc(launch.pools + current().task.pool * kCounterStride, count - 1);
      if (nth < count) atomicAdd(launch.claims, 1);
    }
    return __shfl_sync(kAllLanes, nth, 0);
  }
};

// What a body does on the helper warps unless it says otherwise.
struct Body {
  static __device__ void dispatch(Dispatcher&) {}
  static __device__ void load(Role&) {}
};

}  // namespace mpk
