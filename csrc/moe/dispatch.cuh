// The dispatcher turns the routing into the items of a grouped GEMM. An item is one n-block, with a
// list of choices that is sorted by expert:
//
//     choices           (expert 3, row 0)  (expert 3, row 2)  (expert 7, row 1)  (expert 9, row 0)
//     expert_starts             1                  0                  1                  1
//
// An item of the gate-up GEMM lists one expert. An item of the down GEMM lists as many as fit.
#pragma once

#include "moe/routing.cuh"
#include "moe/weights.cuh"
#include "ptx/copy.cuh"

namespace mpk {

template <class Op>
struct ExpertDispatch {
  // A list is longer than this only if one expert alone has more choices.
  static constexpr u32 kMaxChoices = 8 * kLaneRows;
  static constexpr u32 kExpertTiles = Op::kInner / MMA_N;  // An expert's gate has these MMA tiles.

  // The active experts' MMA tiles are laid end to end, and each SM takes an even run of them.
  static __device__ void enqueue_gate_up(Dispatcher& dispatcher, const Routing<Op>& routing) {
    const Tile tile = dispatcher.tile();
    const u32 total = routing.num_active() * kExpertTiles;
    const u32 end = total * (tile.part + 1) / tile.parts;
#pragma unroll 1
    for (u32 t = total * tile.part / tile.parts, count; t < end; t += count) {
      // An item ends with its expert, with this SM's run, or when its gated n-block is full.
      const RoutedRows rows = routing.rows_of(routing.active_expert(t / kExpertTiles));
      const u32 first = t % kExpertTiles;
      count = min(min(kExpertTiles - first, end - t), kMmaTiles / 2u);
      rows.append_choices(dispatcher, 0);
      dispatcher.enqueue({{rows.count()}, {1}, first * MMA_N, (first + count) * MMA_N});
    }

    // One SM counts the active experts, for the statistics.
    if (tile.part == 0 && dispatcher.lane == 0)
      atomicAdd(dispatcher.launch.claims + 1, routing.num_active());
  }

  // Every SM visits every active expert, in ascending order, for its own tile of the outputs.
  static __device__ void enqueue_down(Dispatcher& dispatcher, Routing<Op>& routing) {
    if constexpr (Op::kRenormalized) routing.renormalize();
    Item item{{0}, {0}, dispatcher.tile().begin, dispatcher.tile().end};
#pragma unroll 1
    for (u32 i = 0; i < routing.num_active(); ++i) {
      const RoutedRows rows = routing.rows_of(routing.active_expert(i));
      if (item.num_choices && item.num_choices + rows.count() > kMaxChoices) {
        dispatcher.enqueue(item);
        item.num_choices = 0;
        item.expert_starts = 0;
      }
      rows.append_choices(dispatcher, item.num_choices);
      item.expert_starts |= 1 << item.num_choices;
      item.num_choices += rows.count();
    }
    if (item.num_choices) dispatcher.enqueue(item);
  }
};

// Memory would idle until the router has run. So the router also runs earlier, on the layer's
// input, and each SM prefetches into L2 the weights that it would start with by that prediction.
// It prefetches a little after each poll for the true logits, since a flood would delay the
// activations. A wrong prediction wastes only bandwidth that nothing else could use.
template <class Op>
struct ExpertPrefetch {
  static constexpr u32 kBytesPerPoll = 12 * 1024;
  static constexpr u32 kMaxBytes = 192 * 1024;

  u32 expert = 0;
  // Index 2 i stands for the gate's weight row i, and 2 i + 1 for the up projection's.
  u32 next = 0;
  u32 end = 0;

  // The prefetch starts where enqueue_gate_up would, if the prediction were right.
  static __device__ ExpertPrefetch from(const Dispatcher& dispatcher,
                                        const Routing<Op>& predicted) {
    constexpr u32 kExpertTiles = ExpertDispatch<Op>::kExpertTiles;
    const Tile tile = dispatcher.tile();
    const u32 t = predicted.num_active() * kExpertTiles * tile.part / tile.parts;
    const u32 first = 2 * MMA_N * (t % kExpertTiles);
    return {predicted.active_expert(t / kExpertTiles), first,
            first + kMaxBytes / ExpertWeights<Op>::row_bytes(dispatcher)};
  }

  // Each of the first few lanes prefetches one weight row.
  __device__ void issue_some(const Dispatcher& dispatcher) {
    const u32 index = next + dispatcher.lane;
    const u32 bytes = ExpertWeights<Op>::row_bytes(dispatcher);
    const bool issues = index < end && dispatcher.lane * bytes < kBytesPerPoll;
    if (issues) {
      const u32 weight_row = index / 2 % Op::kInner;
      ptx::prefetch_l2(ExpertWeights<Op>::address(dispatcher, index % 2, expert, weight_row),
                       bytes);
    }
    next += __popc(__ballot_sync(kAllLanes, issues));
  }
};

}  // namespace mpk
