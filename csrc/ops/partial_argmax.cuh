// The best rank of one slice of the vocabulary, a warp a row. Without a filter it includes the
// noise, and the best of the slices is the sample. With one, it tells which slices can matter.
#pragma once

#include "ops/logits.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct PartialArgmax : Body {
  static __device__ void run(Worker& worker) {
    const u32 slice = worker.tile().begin;
    worker.await_inputs();
    if (!worker.launch.step.burst) return;
    for (u32 row = worker.warp; row < worker.rows(); row += kWorkerWarps) {
      const Sampling& sampling = worker.launch.step.sampling[row];
      const Noise noise(sampling, worker.shared.rows[row].position);
      const Half* logits = worker.operand(Op::logits, row);
      u64 best = 0;
      if (sampling.temperature > 0 && !is_filtered(sampling))
        for_each_rank<Op>(logits, slice, worker.lane,
                          [&](u64 rank) { best = max(best, noise.perturb(rank)); });
      else
        for_each_rank<Op>(logits, slice, worker.lane, [&](u64 rank) { best = max(best, rank); });
      best = warp_best(best);
      if (worker.lane == 0)
        ptx::store(reinterpret_cast<u64*>(worker.operand<float>(Op::output, row)) + slice, best);
    }
  }
};

}  // namespace mpk
