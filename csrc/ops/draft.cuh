// Draft ends one of the drafter's forward passes. It takes the best of PartialArgmax's keys as a
// draft, and sets the rows of the next pass, which is the next round's if no draft is left to make.
//
// A parallel drafter makes draft j in its request's row j. An autoregressive one makes one draft a
// pass, in the row of the last token made, where its hidden state stays. The task's argument counts
// the drafts that exist after it.
#pragma once

#include "sampling/logits.cuh"
#include "speculation/boundary.cuh"

namespace mpk {

template <class Op>
struct Draft : Boundary {
  // A warp takes a row.
  static __device__ void choose(Worker& worker, u32 row) {
    Rounds& rounds = worker.shared.rounds;
    const u32 request = row / kRoundRows;
    const u32 nth = row % kRoundRows;
    const Rounds::Request state = rounds.requests[request];
    if (!state.is_live || (Op::kIsParallel ? nth == 0 : nth != state.accepted)) return;

    const auto* keys = reinterpret_cast<const SortKey*>(worker.operand<float>(Op::partials, row));
    SortKey best = 0;
#pragma unroll
    for (u32 first = 0; first < Op::kSlices; first += 32)
      best = max(best, ptx::load(keys + min(first + worker.lane, Op::kSlices - 1)));
    int token = token_of(warp_max_key(best));
    if constexpr (Op::token_offsets != kAbsent)
      token += *worker.operand<i64>(Op::token_offsets, token);

    const u32 draft = Op::kIsParallel ? nth : worker.arguments().size;
    if (worker.lane == 0) {
      rounds.tokens[row - nth + draft] = token;
      if (worker.tile().part == 0)
        worker.launch.speculation.drafts[request * kDrafts + draft - 1] = token;
    }
  }

  static __device__ void set_next_row(Worker& worker, u32 index) {
    const Rounds& rounds = worker.shared.rounds;
    const u32 request = index / kRoundRows;
    const u32 nth = index % kRoundRows;
    const Rounds::Request state = rounds.requests[request];
    const u32 drafts = worker.arguments().size;
    Row row = idle_row();
    if (drafts == kDrafts) {
      if (state.goes_on)
        row = row_ahead(worker.launch, request, state.made + nth, rounds.tokens[index]);
      set_row(worker.shared, index, row, nth, kDrafts - nth);
    } else {
      // The drafter pairs each token with the position before it.
      if (state.is_live && nth == state.accepted)
        row = row_ahead(worker.launch, request, state.made + drafts - 1,
                        rounds.tokens[index - nth + drafts]);
      set_row(worker.shared, index, row, 0, 0);
    }
  }

  static __device__ void run(Worker& worker) {
    worker.await_inputs();
    for (u32 row = worker.warp; row < worker.rows(); row += kWorkerWarps) {
      choose(worker, row);
      __syncwarp();
    }
    worker.sync();  // The drafts are stored.
    if (worker.warp == 0) {
      for_each_row(worker, [&](u32 row, bool is_spare) {
        if (!is_spare) set_next_row(worker, row);
      });
    }
    leave(worker);
  }
};

}  // namespace mpk
