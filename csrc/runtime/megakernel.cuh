// The megakernel is persistent and warp-specialised. One CTA is resident on each SM, and each of
// its warps walks that SM's tasks in order:
//
//     warps 0-7   workers      compute                              worker.cuh
//     warp  8     loader       fills the ring, by TMA or cp.async   loader.cuh
//     warp  9     scheduler    awaits and signals events            scheduler.cuh
//     warp 10     dispatcher   cuts tasks into items at run time    dispatcher.cuh
//     warp 11     prefetcher   prefetches into L2, or helps warp 8  loader.cuh
//
// The generated source lists the bodies (see body.cuh), and defines the MPK_ constants. Those that
// describe the GPU come from vllm_mpk/targets.
#pragma once

#include "ptx/registers.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/body.cuh"
#include "runtime/scheduler.cuh"

namespace mpk {

constexpr int kLoaderWarp = kWorkerWarps;
constexpr int kSchedulerWarp = kWorkerWarps + 1;
constexpr int kDispatcherWarp = kWorkerWarps + 2;
constexpr int kPrefetcherWarp = kWorkerWarps + 3;

// One copy of a body's code serves every task whose `body` is one of kBodies.
template <class Code, u32... kBodies>
struct Serving : Code {
  static __device__ bool serves(u32 body) {
    const bool is_own = ((body == kBodies) || ...);
#ifdef MPK_LEAN
    // A switch over many bodies makes the compiler lose sight of a warp's convergence, and values
    // that are uniform then take every lane's registers. The vote keeps it from making a switch.
    return __any_sync(kAllLanes, is_own);
#else
    return is_own;
#endif
  }
};

// Without __forceinline__ a large kernel would make this a call, which needs a stack.
template <class... Bodies>
__device__ __forceinline__ void run_megakernel(const Launch& launch) {
  extern __shared__ Shared shared_memory[];
  Shared& shared = shared_memory[0];
  const u32 first_task = launch.queue_starts[blockIdx.x];
  const u32 end_task = launch.queue_starts[blockIdx.x + 1];
  if (threadIdx.x < launch.step.rows) shared.init_row(launch, threadIdx.x);
  const u32 iterations = max(launch.step.burst, 1u);
  if (threadIdx.x == 32) {
    shared.total_tasks = iterations * (end_task - first_task);
    shared.init_barriers();
  }
  if constexpr (kWideSteps) {
    for (u32 i = threadIdx.x; i < launch.num_tensor_maps; i += kBlockThreads)
      ptx::acquire_tensor_map(launch.tensor_maps + i);
  }
  __syncthreads();

  // This too would become a call, with two weight formats and a drafter.
  const auto run_tasks = [&](auto role, auto run_body) __attribute__((always_inline)) {
    while (role.task_queue.count < shared.total_tasks) {
      role.begin_task();
      const u32 body = role.body();
      // This fold is a switch: it runs the first body that serves the task, and stops there.
      ((Bodies::serves(body) && (run_body(Bodies{}, role), true)) || ...);
      role.end_task();
    }
  };

  // Only the bodies of a wide kernel need to have feed().
  const auto feed = [](auto& feeder) __attribute__((always_inline)) {
    const auto run_body = [&](auto body) { body.feed(feeder); };
    ((Bodies::serves(feeder.body()) && (run_body(Bodies{}), true)) || ...);
  };

  // This tells the compiler that the branches are uniform within a warp.
  const u32 warp = ptx::kept(threadIdx.x / 32);
  if (warp < kWorkerWarps) {
    if constexpr (kMovesRegisters) ptx::grow_registers<kWorkerRegisters>();
    run_tasks(Worker{{launch, shared}, warp}, [](auto body, Worker& worker) {
      worker.trace.begin(worker.span());
      body.run(worker);
      worker.trace.end(worker.span());
    });
  } else {
    if constexpr (kMovesRegisters) ptx::shrink_registers<kHelperRegisters>();
    const bool is_second_loader = kLoaderWarps > 1 && warp == kPrefetcherWarp;
    if (warp == kLoaderWarp || is_second_loader)
      run_tasks(Loader{{launch, shared}, is_second_loader},
                [](auto body, Loader& loader) { body.load(loader); });
    else if (warp == kSchedulerWarp)
      Scheduler{launch, shared, first_task, end_task - first_task, iterations}.run(feed);
    else if (warp == kDispatcherWarp)
      run_tasks(Dispatcher{{launch, shared}},
                [](auto body, Dispatcher& dispatcher) { body.dispatch(dispatcher); });
    else if constexpr (kLookaheadStages > 0)
      run_tasks(Prefetcher{launch, shared},
                [](auto body, Prefetcher& prefetcher) { body.load(prefetcher); });
  }
}

}  // namespace mpk
