// What the warps of one block share.
#pragma once

#include "ptx/barrier.cuh"
#include "runtime/rows.cuh"

namespace mpk {

constexpr int kStages = MPK_RING_STAGES;
constexpr int kStageBytes = 16384 + 512;  // the excess pads rows apart across the banks
constexpr int kScratchBytes = 37 * 1024;
constexpr int kQueueDepth = 8, kItemDepth = 4;
constexpr int kLookahead = MPK_LOOKAHEAD_STAGES;
constexpr int kRowLimit = MPK_ROW_LIMIT;  // no launch of this kernel has more

struct alignas(16) QueuedTask {
  Binding operands[kMaxOperands];
  Task task;
  u32 index;  // of the task, for a fault
  u32 iteration;
  ptx::Barrier announced;  // the task and its operands are here
  ptx::Barrier ready;      // its event has fired if it is counted, and the last task finished
  ptx::Barrier finished;   // every role has left it, so the entry is free
};

// A piece of a task that is cut at run time: positions [begin, end) of a row, or those outputs for
// a list of choices.
struct alignas(16) Item {
  union {
    u32 row, choices;  // kNone ends the task
  };
  union {
    u32 split, firsts;  // a bit for each expert's first choice in the list
  };
  u32 begin, end;
};

// A row's choice of an expert.
struct alignas(8) Choice {
  u16 expert;
  unsigned char row, rank;
  float weight;
};

struct QueuedItem {
  Item item;
  int blocks[32];         // the KV blocks that it starts with
  ptx::Barrier given;     // the item is here
  ptx::Barrier loaded;    // the loader is free for another
  ptx::Barrier finished;  // every role has left it, so the entry is free
};

struct Shared {
  alignas(128) char stages[kStages][kStageBytes];
  alignas(16) char scratch[kScratchBytes];  // the running task's, from `ready` to `finished`
  QueuedTask queue[kQueueDepth];
  QueuedItem items[kItemDepth];
  Row rows[kMaxRows];
  volatile u32 issued;      // stages that the loader has started on
  ptx::Barrier rows_ready;  // they are this iteration's, and the last iteration's KV is visible
  ptx::Barrier filled[kStages];          // the loader's copies have landed
  ptx::Barrier drained[kStages];         // every worker warp has read the stage
  Choice choices[kItemDepth][kMaxRows];  // of each entry of `items`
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

// The same in one register, where the length is a power of two. Every role is short of them.
template <int kLength>
struct Counter {
  static_assert((kLength & (kLength - 1)) == 0);
  u32 count = 0;

  __device__ u32 index() const { return count % kLength; }
  __device__ u32 parity() const { return count / kLength % 2; }
  __device__ void advance() { ++count; }
};

}  // namespace mpk
