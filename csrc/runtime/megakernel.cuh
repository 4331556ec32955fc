// One block an SM: worker warps, and a loader, scheduler, dispatcher and prefetcher warp, each
// walking the SM's queue. The generated source defines the MPK_ constants and lists the bodies
// that a task's `body` indexes.
#pragma once

#include "ptx/registers.cuh"
#include "runtime/dispatcher.cuh"
#include "runtime/prefetcher.cuh"
#include "runtime/scheduler.cuh"

namespace mpk {

// An even share of the registers, 168, leaves the workers on the edge of spilling.
constexpr int kWorkerRegisters = 216, kHelperRegisters = 72;

__device__ inline void init_barriers(Shared& shared) {
  constexpr int kReaders = kWorkerWarps + 1 + (kLookahead > 0);  // with the loader and prefetcher
  for (int i = 0; i < kStages; ++i) {
    shared.filled[i].init(1);
    shared.drained[i].init(kWorkerWarps);
  }
  for (QueuedTask& entry : shared.queue) {
    entry.announced.init(1);
    entry.ready.init(1);
    entry.finished.init(kReaders + 1);
  }
  for (QueuedItem& entry : shared.items) {
    entry.given.init(1);
    entry.loaded.init(1);
    entry.finished.init(kReaders);
  }
  shared.issued = 0;
  shared.rows_ready.init(1);
  ptx::fence_async_proxy();
}

// One copy of a body's code, for the tasks whose `body` is any of these.
template <class Code, u32... kBodies>
struct Serving : Code {
  static __device__ bool serves(u32 body) { return ((body == kBodies) || ...); }
};

// Past some size the compiler would leave this a call, which needs a stack.
template <class... Bodies>
__device__ __forceinline__ void run_megakernel(const Launch& launch) {
  extern __shared__ Shared block_memory[];
  Shared& shared = block_memory[0];
  const u32 first = launch.queue_starts[blockIdx.x], end = launch.queue_starts[blockIdx.x + 1];
  if (threadIdx.x < launch.step.rows)
    shared.rows[threadIdx.x] = first_iteration(launch.step, threadIdx.x);
  if (threadIdx.x == 32) init_barriers(shared);
  __syncthreads();

  const u32 iterations = max(launch.step.burst, 1u);
  const auto run_queue = [&](auto role, auto run_body) {
    while (role.queue.count < iterations * (end - first)) {
      role.begin_task();
      const u32 body = role.body();
      ((Bodies::serves(body) && (run_body(Bodies{}, role), true)) || ...);
      role.end_task();
    }
  };
  // The shuffle tells the compiler that the branch is uniform within a warp.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp < kWorkerWarps) {
    ptx::grow_registers<kWorkerRegisters>();
    run_queue(Worker{{launch, shared}, warp}, [](auto body, Worker& worker) {
      worker.trace.begin(worker.span());
      body.run(worker);
      worker.trace.end(worker.span());
    });
  } else {
    ptx::shrink_registers<kHelperRegisters>();
    if (warp == kWorkerWarps)
      run_queue(Loader{{launch, shared}}, [](auto body, Loader& loader) { body.load(loader); });
    else if (warp == kWorkerWarps + 1)
      Scheduler{launch, shared, first, end - first, iterations}.run();
    else if (warp == kWorkerWarps + 2)
      run_queue(Dispatcher{{launch, shared}},
                [](auto body, Dispatcher& dispatcher) { body.dispatch(dispatcher); });
    else if constexpr (kLookahead > 0)
      run_queue(Prefetcher{launch, shared},
                [](auto body, Prefetcher& prefetcher) { body.load(prefetcher); });
  }
}

}  // namespace mpk
