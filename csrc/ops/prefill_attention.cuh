// This is attention for steps with prompt tokens. A StoreKv task has put all of the step's keys and
// values in the cache, so a request may have any number of rows: a group reads what precedes it
// through the ring, and only its own rows from the activations (see attention/append.cuh).
#pragma once

#include "ops/attention.cuh"

namespace mpk {

template <class Op>
struct PrefillAttention : Attention<Op> {
  // This loader waits for the store, whatever its items are: a request may have a prefix hit on
  // blocks that another request fills in this step.
  static __device__ void load(Loader& loader) {
    await_barrier<kQueueWait>(loader.launch, loader.current().ready, loader.task_queue.phase());
    Attention<Op>::load(loader);
  }

  static __device__ void load(Prefetcher& prefetcher) { Attention<Op>::load(prefetcher); }
};

}  // namespace mpk
