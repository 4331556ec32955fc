// PartialArgmax finds the highest sort key in one slice of the vocabulary. A warp takes a row.
//
// Unless the row is filtered, the key includes any noise, and the highest of the slices' keys is
// the sample. For a filtered row it has no noise, and tells Sample which slices can matter. A
// drafter's keys never have noise. A row with adjustments first gets its scores for the slice.
#pragma once

#include "runtime/body.cuh"
#include "sampling/adjust.cuh"
#include "sampling/keep.cuh"
#include "sampling/logits.cuh"

namespace mpk {

template <class Op>
struct PartialArgmax : Body {
  template <class Logit>
  static __device__ SortKey lanes_best(const Worker& worker, int id, u32 row, u32 slice) {
    const Sampling& sampling = worker.launch.step.sampling[row];
    const GumbelNoise noise(sampling, worker.shared.rows[row].position);
    const Logit* logits = worker.operand<Logit>(id, row);
    SortKey best = 0;
    if (!Op::kIsGreedy && sampling.temperature > 0 && !is_filtered(sampling))
      for_each_key<Op>(logits, slice, worker.lane,
                       [&](SortKey key) { best = max(best, noise.perturb<Logit>(key)); });
    else
      for_each_key<Op>(logits, slice, worker.lane, [&](SortKey key) { best = max(best, key); });
    return best;
  }

  static __device__ SortKey lanes_best(const Worker& worker, u32 row, u32 slice) {
    if constexpr (Op::scores != kAbsent) {
      keep_logits<Op>(worker, row, slice);
      if (is_adjusted(worker.launch, row)) {
        SliceScores<Op>::write(worker, row, slice);
        return lanes_best<float>(worker, Op::scores, row, slice);
      }
    }
    return lanes_best<Half>(worker, Op::logits, row, slice);
  }

  static __device__ void run(Worker& worker) {
    const u32 slice = worker.tile().begin;
    worker.await_inputs();
    if (!worker.launch.step.burst) return;  // The engine samples this step itself.
    for (u32 row = worker.warp; row < worker.rows(); row += kWorkerWarps) {
      const SortKey best = warp_max_key(lanes_best(worker, row, slice));
      if (worker.lane == 0)
        ptx::store(reinterpret_cast<SortKey*>(worker.operand<float>(Op::output, row)) + slice,
                   best);
    }
  }
};

}  // namespace mpk
