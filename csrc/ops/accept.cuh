// Accept ends the target's forward pass. Sample has drawn a token for every row, and a draft is
// accepted if it is the previous row's draw and all earlier drafts were accepted:
//
//     row's token   t    d1   d2   d3
//     its draw      d1   d2   x    y        The round makes d1, d2 and x.
//
// Every token made is thus the target's own draw. A draft is accepted with its probability under
// the target, as it is by rejection sampling when the drafter is greedy.
#pragma once

#include "sampling/logits.cuh"
#include "speculation/boundary.cuh"

namespace mpk {

template <class Op>
struct Accept : Boundary {
  // Synthetic acceptance hashes a token that no vocabulary has, so it is independent of the draws.
  static __device__ bool agrees(const Launch& launch, u32 index, const Row& row, int draft,
                                int drawn) {
    const Speculation& speculation = launch.speculation;
    if (!speculation.is_synthetic) return draft == drawn;
    const GumbelNoise noise(launch.step.sampling[index], row.position);
    const float rate = speculation.acceptance[index % kRoundRows];
    return draft >= 0 && noise.uniform(kTokenMask + 1) < rate;
  }

  static __device__ void accept(Worker& worker, u32 index, bool is_spare) {
    const Step& step = worker.launch.step;
    const u32 lane = ptx::lane();
    const u32 request = index / kRoundRows;
    const u32 nth = index % kRoundRows;
    const u32 round = worker.current().iteration;
    const bool exists = !is_spare && index < worker.rows();
    const Row row = exists ? worker.shared.rows[index] : idle_row();
    const bool is_live = row.slot >= 0;
    Rounds& rounds = worker.shared.rounds;
    const u32 made_before = round ? rounds.requests[request].made : 0;

    // Count the request's accepted drafts. Its last row has none to judge, so the count ends there.
    const int drawn = is_live ? ptx::load(step.sampled + index * step.burst + round) : 0;
    const bool has_draft = is_live && nth < kDrafts;
    const int draft = !has_draft ? -1
                      : round    ? rounds.tokens[index + 1]
                                 : step.token_ids[index + 1];
    const u32 agreeing =
        __ballot_sync(kAllLanes, has_draft && agrees(worker.launch, index, row, draft, drawn));
    const u32 accepted = __ffs(~agreeing >> (lane - nth)) - 1;
    const bool makes_token = is_live && nth <= accepted;
    const int token = nth < accepted ? draft : drawn;
    const u32 made = made_before + (is_live ? accepted + 1 : 0);

    // Note whether it takes part in the next round, which begins with the last token made.
    const Sampling& sampling = step.sampling[index];
    const u32 stopping = __ballot_sync(kAllLanes, makes_token && is_stop(sampling, token));
    const bool stops = stopping >> (lane - nth) << (32 - kRoundRows);
    const bool goes_on = is_live && !stops && made < sampling.budget && round + 1 < step.burst;
    __syncwarp();  // Every lane has read the old state.
    if (makes_token && nth == accepted) rounds.tokens[index - nth] = token;
    if (nth == 0 && !is_spare)
      rounds.requests[request] = {static_cast<u16>(made), static_cast<unsigned char>(accepted),
                                  is_live, goes_on};

    // One SM reports to the engine.
    const Speculation& results = worker.launch.speculation;
    if (worker.tile().part == 0 && exists) {
      if (makes_token)
        results.tokens[request * step.burst * kRoundRows + made_before + nth] = token;
      if (nth == 0) {
        results.counts[request] = made;
        results.accepted[request * step.burst + round] = is_live ? static_cast<int>(accepted) : -1;
      }
    }

    // Set the drafter's rows. A parallel one gets the last token and then masks, at the positions
    // that follow. Any other gets each token made, in the row that drew it.
    if constexpr (Op::kMaskToken >= 0) {
      const int last = __shfl_sync(kAllLanes, token, lane - nth + accepted);
      const int own = nth ? Op::kMaskToken : last;
      const Row next = is_live ? row_ahead(worker.launch, request, made + nth, own) : idle_row();
      if (!is_spare) set_row(worker.shared, index, next, nth, kDrafts - nth);
    } else {
      const Row next = makes_token ? Row{row.slot, token, row.position, row.past} : idle_row();
      if (!is_spare) set_row(worker.shared, index, next, nth, accepted - nth);
    }
  }

  static __device__ void run(Worker& worker) {
    worker.await_inputs();
    if (worker.warp == 0)
      for_each_row(worker, [&](u32 row, bool is_spare) { accept(worker, row, is_spare); });
    leave(worker);
  }
};

}  // namespace mpk
