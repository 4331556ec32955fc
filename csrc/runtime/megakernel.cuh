// One block an SM: worker warps, a loader warp and a scheduler warp, each walking the SM's queue.
// The generated source defines the MPK_ constants and lists the bodies that a task's `body`
// indexes.
#pragma once

#include "ptx/registers.cuh"
#include "runtime/roles.cuh"
#include "runtime/scheduler.cuh"

namespace mpk {

// An even share of the registers, 168, leaves the workers on the edge of spilling.
constexpr int kWorkerRegisters = 216, kHelperRegisters = 72;

__device__ inline void init_barriers(Shared& shared) {
  for (int i = 0; i < kStages; ++i) {
    shared.filled[i].init(1);
    shared.drained[i].init(kWorkerWarps);
  }
  for (QueuedTask& entry : shared.queue) {
    entry.announced.init(1);
    entry.ready.init(1);
    entry.finished.init(kWorkerWarps + 1);
  }
  shared.rows_ready.init(1);
  ptx::fence_async_proxy();
}

// Past some size the compiler would leave this a call, which needs a stack.
template <class... Bodies>
__device__ __forceinline__ void run_megakernel(const Launch& launch) {
  extern __shared__ Shared block_memory[];
  Shared& shared = block_memory[0];
  const u32 first = launch.queue_starts[blockIdx.x], end = launch.queue_starts[blockIdx.x + 1];
  if (threadIdx.x < launch.step.rows)
    shared.rows[threadIdx.x] = first_turn(launch.step, threadIdx.x);
  if (threadIdx.x == 32) init_barriers(shared);
  __syncthreads();

  const u32 turns = max(launch.step.burst, 1u);
  const auto run_queue = [&](auto role, auto run_body) {
    for (; role.turn < turns; ++role.turn)
      for (u32 index = first; index < end; ++index) {
        role.begin_task();
        u32 body = role.current().task.body;
        ((body-- == 0 && (run_body(Bodies{}, role), true)) || ...);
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
      Scheduler{launch, shared, first, end - first, turns}.run();
  }
}

}  // namespace mpk
