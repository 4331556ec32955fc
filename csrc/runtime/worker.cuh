// The worker warps run a body's run(). They are the ring's consumers, and do all the arithmetic.
#pragma once

#include "runtime/peers.cuh"
#include "runtime/role.cuh"
#include "runtime/trace.cuh"

namespace mpk {

struct Worker : Role {
  u32 warp;
  mutable Trace trace{};

  __device__ Span* span() const { return launch.spans + current().index * kWorkerWarps + warp; }

  // This is __syncthreads for the workers alone.
  static __device__ void sync() { ptx::named_barrier_sync<kWorkerWarps * 32>(); }

  // A warp takes these rows, in a body that `deals_rows`.
  __device__ u32 first_row() const { return kWideSteps ? tile().part + warp * tile().parts : warp; }
  __device__ u32 row_stride() const { return kWorkerWarps * (kWideSteps ? tile().parts : 1); }

  // A body calls this once, before it touches the rows, an activation or the scratch space.
  __device__ void await_inputs() {
    const Stopwatch waiting(trace.dependency_cycles);
    await_barrier<kQueueWait>(launch, current().ready, task_queue.phase());
  }

  // A body calls this if its first item depends on an input, so that a trace counts the wait.
  __device__ void await_first_item() const {
    const Stopwatch waiting(trace.dependency_cycles);
    await_barrier<kQueueWait>(launch, current_item().full, item_queue.phase());
  }

  template <class Attempt>
  __device__ void poll(Attempt attempt) const {
    const Stopwatch waiting(trace.dependency_cycles);
    Role::poll(attempt);
  }

  // The lanes visit indices [begin, end), kStep apart. Several warps can share a range by `kWarps`.
  //
  // All lanes leave this loop together. The compiler takes a loop that they leave one by one for a
  // spin wait, if it has a ptx::load. It then trusts no worker to be converged, in any body, so
  // warp-uniform values take every lane's registers, and each shuffle gets a guard.
  template <u32 kStep = 1, u32 kWarps = 1, class Visit>
  __device__ void for_each_index(u32 begin, u32 end, Visit visit) const {
#pragma unroll 1
    for (u32 first = begin + warp % kWarps * 32 * kStep; first < end;
         first += kWarps * 32 * kStep) {
      if (first + lane * kStep < end) visit(first + lane * kStep);
      __syncwarp();
    }
  }

  // Every worker awaits and releases every stage, even one that it does not read. So no worker can
  // be a whole lap away from a barrier, where the phase would be ambiguous.
  __device__ const char* await_stage() {
    const Stopwatch waiting(trace.data_cycles);
    await_barrier<kRingWait>(launch, shared.full_barriers[ring.index], ring.phase);
    return shared.stages[ring.index];
  }

  // A bare arrival can overtake this warp's reads of the stage, and the next TMA copy would then
  // race them. So the barrier's address depends on `read_bits`, which must depend on every one of
  // those reads. A fence would also wait for the activations that are being loaded.
  __device__ void release_stage_after(u32 read_bits, bool is_done = true) const {
    arrive_as_warp(shared.empty_barriers[ring.index + (read_bits & launch.zero)], is_done);
  }

  // These two take the next activations that the body's feed() streams (see feeder.cuh).
  __device__ void await_fed_inputs() {
    const Stopwatch waiting(trace.dependency_cycles);
    await_barrier<kRingWait>(launch, shared.inputs[input_queue.index()].full, input_queue.phase());
  }

  __device__ void release_fed_inputs() {
    arrive_as_warp(shared.inputs[input_queue.index()].empty);
    input_queue.advance();
  }

  // A body writes every activation with this, so that no reader can take one for the sentinel.
  template <class T>
  __device__ void write(T* output, T value) const {
    ptx::store(output, avoid_sentinel(value));
  }

  // An operator that pushes writes its output to every rank, for an all-reduce or an all-gather.
  template <class T>
  __device__ void write(T* output, T value, bool pushes) const {
    if (pushes)
      push(launch, output, avoid_sentinel(value));
    else
      write(output, value);
  }
};

}  // namespace mpk
