// What the warps of one block share.
#pragma once

#include "ptx/barrier.cuh"
#include "runtime/rows.cuh"

namespace mpk {

constexpr int kStages = MPK_RING_STAGES;
constexpr int kStageBytes = 16384 + 512;  // the excess pads rows apart across the banks
constexpr int kScratchBytes = 37 * 1024;
constexpr int kQueueDepth = 8;

struct alignas(16) QueuedTask {
  Binding operands[kMaxOperands];
  Task task;
  u32 index;               // of the task, for a fault
  ptx::Barrier announced;  // the task and its operands are here
  ptx::Barrier ready;      // its event has fired if it is counted, and the last task finished
  ptx::Barrier finished;   // the loader and all workers have left it, so the entry is free
};

struct Shared {
  alignas(128) char stages[kStages][kStageBytes];
  alignas(16) char scratch[kScratchBytes];  // the running task's, from `ready` to `finished`
  QueuedTask queue[kQueueDepth];
  Row rows[kMaxRows];
  ptx::Barrier rows_ready;        // they are this turn's, and the last turn's KV is visible
  ptx::Barrier filled[kStages];   // the loader's copies have landed
  ptx::Barrier drained[kStages];  // every worker warp has read the stage
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A position in a cyclic array of barriers. The parity names the lap.
template <int kLength>
struct Cursor {
  u32 index = 0, parity = 0;

  __device__ void advance() {
    if (++index == kLength) index = 0, parity ^= 1;
  }
};

}  // namespace mpk
