// Ngram drafts by prompt lookup. It finds the longest earlier match of a request's last tokens, the
// latest of equals, and proposes what followed it. The last token fills any draft that is left.
//
// All workers of an SM take one request together. A request stays on its SM from round to round, so
// its history needs no fence. The drafts leave as sort keys, as if from one slice of PartialArgmax.
#pragma once

#include "sampling/logits.cuh"
#include "speculation/boundary.cuh"

namespace mpk {

template <class Op>
struct Ngram : Body {
  static constexpr u32 kLaneTokens = 8;  // They share one trip to L2.

  // A match is its length over the index at which it ends, so the best is the largest.
  using Match = u64;

  struct Scratch {
    Match per_warp[kWorkerWarps];
  };

  static __device__ Match match_ending_at(const int* history, u32 length, u32 end) {
    u32 size = 1;
    while (size < min(end, Op::kLongest) && history[end - 1 - size] == history[length - 1 - size])
      ++size;
    return size >= Op::kShortest ? u64{size} << 32 | end : 0;
  }

  static __device__ Match find_match(Worker& worker, const int* history, u32 length) {
    const int last = history[length - 1];
    Match best = 0;
    worker.for_each_index<kLaneTokens, kWorkerWarps>(0, length - 1, [&](u32 first) {
      u32 hits = 0;
#pragma unroll
      for (u32 i = 0; i < kLaneTokens; ++i)
        hits |= (first + i < length - 1 && history[first + i] == last) << i;
      for (; hits; hits &= hits - 1)
        best = max(best, match_ending_at(history, length, first + __ffs(hits)));
    });
    Scratch& scratch = worker.scratch<Scratch>();
    best = warp_max_key(best);
    if (worker.lane == 0) scratch.per_warp[worker.warp] = best;
    worker.sync();  // Every warp's match is stored.
    return warp_max_key(scratch.per_warp[worker.lane % kWorkerWarps]);
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    const u32 lane = worker.lane;
    worker.await_inputs();
    for (u32 request = tile.part; request * kRoundRows < worker.rows(); request += tile.parts) {
      const Rounds::Request state = worker.shared.rounds.requests[request];
      if (!state.is_live) continue;

      // Add the round's tokens to the history. Each is in the row that drew it.
      const Row* rows = worker.shared.rows + request * kRoundRows;
      int* history =
          worker.operand<int>(Op::history, worker.launch.speculation.history_rows[request]);
      if (worker.warp == 0 && lane <= state.accepted)
        history[rows[lane].past + 1] = rows[lane].token;
      worker.sync();  // The history is whole, and the previous request's matches have been read.

      const u32 length = rows[state.accepted].past + 2;
      const Match match = find_match(worker, history, length);
      if (worker.warp == 0 && lane < kDrafts) {
        const int token = history[min(match ? static_cast<u32>(match) + lane : length, length - 1)];
        float* output = worker.operand<float>(Op::output, request * kRoundRows + 1 + lane);
        ptx::store(reinterpret_cast<SortKey*>(output), make_key(0, token));
      }
      __syncwarp();
    }
  }
};

}  // namespace mpk
