// This is the layout of an SM's shared memory, with the mbarriers that guard each part of it.
//
// Three circular buffers connect the warps:
//
//     task queue   scheduler  --> every other warp              the SM's next tasks
//     item queue   dispatcher --> loader, prefetcher, workers   work that is cut at run time
//     ring         loader     --> workers                       weights and cached KV
//
// A wide kernel has a fourth, the input queue, for the activations that the scheduler streams.
//
// Each entry has a full barrier, at which its producer arrives, and an empty barrier, at which its
// consumers arrive. Each barrier completes one phase for each lap of its buffer.
#pragma once

#include "ptx/barrier.cuh"
#include "runtime/rows.cuh"

namespace mpk {

constexpr int kStages = MPK_RING_STAGES;
constexpr int kStageBytes = MPK_STAGE_BYTES;
constexpr int kScratchBytes = MPK_SCRATCH_BYTES;
constexpr int kOperandSlots = MPK_OPERAND_SLOTS;
constexpr int kTaskQueueSize = 8;
constexpr int kItemQueueSize = 4;
constexpr u32 kInputQueueSize = 8;
constexpr int kLookaheadStages = MPK_LOOKAHEAD_STAGES;  // There is no prefetcher if it is 0.
constexpr int kRowLimit = MPK_ROW_LIMIT;                // No launch of this kernel has more rows.

// Without TMA, the prefetcher's warp joins the loader if it would be idle.
constexpr int kLoaderWarps = ptx::kHasTma || kLookaheadStages > 0 ? 1 : 2;
constexpr int kBankLineBytes = 128;  // Shared memory's 32 banks span this.

// On a card with 99 KiB, the kernel for 8 rows may halve the scratch space to gain a ring stage.
#ifdef MPK_SMALL_SCRATCH
constexpr bool kHasSmallScratch = true;
static_assert(kRowLimit == 8 && kMaxQueries == 1);
#else
constexpr bool kHasSmallScratch = false;
#endif

struct alignas(16) QueuedTask {
  Binding operands[kOperandSlots];
  Task task;
  u32 index;  // Faults and traces name a task by its index in the program.
  u32 iteration;
  // The task and its operands are here. The loader may start on it.
  ptx::Barrier full;
  // The SM's previous task has finished, and this task's event has fired if it is a counted one.
  ptx::Barrier ready;
  // Every warp has left the task, so the scheduler may signal its events and reuse the entry.
  ptx::Barrier empty;
};

// An item is a part of a task that is cut at run time. For attention it is positions [begin, end)
// for one group of rows. For experts it is outputs [begin, end) for a list of choices. For
// recurrent state, state/requests.cuh packs a request into it.
struct alignas(16) Item {
  union {
    u32 row;  // The value kNone ends the task, for either kind of item.
    u32 num_choices;
  };
  union {
    u32 split;
    u32 expert_starts;  // Bit i is set if choice i is its expert's first in the list.
  };
  u32 begin;
  u32 end;
};

// A choice says that the router sent a row to an expert.
struct alignas(8) Choice {
  u16 expert;
  unsigned char row;
  unsigned char top_k_index;  // It is 0 for the row's best expert.
  float weight;
};

struct QueuedItem {
  Item item;
  int kv_blocks[32];  // An item starts with these blocks of the KV cache, or of state.
  // The item, its KV blocks and its choices are here.
  ptx::Barrier full;
  // The loader has issued all of the item's copies, so the dispatcher may claim another for it.
  ptx::Barrier issued;
  // Every warp that reads items has left this one, so the entry may be reused.
  ptx::Barrier empty;
};

struct QueuedInputs {
  // The activations of a k-step, or of an item, are in the scratch space.
  ptx::Barrier full;
  // Every worker has used them.
  ptx::Barrier empty;
};

struct Shared {
  // The swizzle of a wide kernel's boxes goes by their address.
  alignas(kWideSteps ? 1024 : 128) char stages[kStages][kStageBytes];
  // The workers own the scratch space from a task's `ready` barrier to its `empty` barrier.
  alignas(16) char scratch[kScratchBytes];
  QueuedTask tasks[kTaskQueueSize];
  QueuedItem items[kItemQueueSize];
  Row rows[kMaxRows];
  // The SM runs this many tasks in the launch. The workers have no register to spare for it.
  u32 total_tasks;
  // The loader has started on this many stages. The prefetcher paces itself by the count.
  volatile u32 issued_stages;
  // `rows` describes this iteration, and the KV that the previous one wrote is visible.
  ptx::Barrier rows_ready;
  // The loader's copies into the stage have landed, so the workers may read it.
  ptx::Barrier full_barriers[kStages];
  // Every worker has read the stage, so the loader may overwrite it.
  ptx::Barrier empty_barriers[kStages];
  // List i belongs to `items[i]`, whose barriers guard it.
  Choice choices[kItemQueueSize][kWideSteps ? 1 : kMaxRows];
  Siblings siblings[kMaxRows];  // They are set only if kMaxQueries is above 1.
  Rounds rounds;
  QueuedInputs inputs[kWideSteps ? kInputQueueSize : 1];

  // Thread i calls this for row i, at the start of a launch.
  __device__ void init_row(const Launch& launch, u32 row) {
    if constexpr (kMaxQueries == 1) {
      rows[row] = initial_row(launch.step, row);
    } else {
      const Siblings found = initial_siblings(launch.speculation, row);
      rows[row] = initial_row(launch, row, found);
      siblings[row] = rows[row].slot < 0 ? Siblings{} : found;
    }
  }

  // One thread calls this before any warp uses a barrier. A warp counts as one arrival.
  __device__ void init_barriers() {
    constexpr int kConsumers = kWorkerWarps + kLoaderWarps + (kLookaheadStages > 0);
    constexpr int kTaskConsumers = kConsumers + 1;           // The dispatcher reads tasks too.
    constexpr int kItemConsumers = kConsumers + kWideSteps;  // The feeder reads items too.
    for (int i = 0; i < kStages; ++i) {
      full_barriers[i].init(kLoaderWarps);
      empty_barriers[i].init(kWorkerWarps);
    }
    for (QueuedTask& entry : tasks) {
      entry.full.init(1);
      entry.ready.init(1);
      entry.empty.init(kTaskConsumers);
    }
    for (QueuedItem& entry : items) {
      entry.full.init(1);
      entry.issued.init(kLoaderWarps);
      entry.empty.init(kItemConsumers);
    }
    if constexpr (kWideSteps) {
      for (QueuedInputs& entry : inputs) {
        entry.full.init(1);
        entry.empty.init(kWorkerWarps);
      }
    }
    issued_stages = 0;
    rows_ready.init(1);
    ptx::fence_async_proxy();
  }
};
static_assert(sizeof(Shared) <= MPK_SHARED_BYTES, "the ring or the operand lists are too long");

// A warp keeps its place in a circular buffer as an index and a phase, which flips with each lap.
template <int kSize>
struct PipelineState {
  u32 index = 0;
  u32 phase = 0;

  __device__ void advance() {
    if (++index == kSize) {
      index = 0;
      phase ^= 1;
    }
  }

  // The result is the state of so many advances ago, which must be within one lap.
  __device__ PipelineState before(u32 steps) const {
    const bool wraps = index < steps;
    return {index - steps + (wraps ? kSize : 0), phase ^ wraps};
  }
};

// One register holds both if the size is a power of two. Every warp is short of registers.
template <int kSize>
struct PackedPipelineState {
  static_assert((kSize & (kSize - 1)) == 0);
  u32 count = 0;

  __device__ u32 index() const { return count % kSize; }
  __device__ u32 phase() const { return count / kSize % 2; }
  __device__ void advance() { ++count; }
};

}  // namespace mpk
