// Each iteration overwrites the last one's logits. A launch whose engine wants logprobs therefore
// copies them out, and the engine scores the whole burst at once.
#pragma once

#include "runtime/worker.cuh"

namespace mpk {

// One warp copies one slice of a row. Slices are whole vectors, and both rows are padded to one.
template <class Op>
__device__ void keep_logits(const Worker& worker, u32 row, u32 slice) {
  constexpr u32 kPerVector = sizeof(uint4) / sizeof(Half);
  constexpr u32 kPitch = ceil_div(Op::kVocabulary, kPerVector) * kPerVector;
  Half* const kept = worker.launch.adjustments.kept_logits;
  if (!kept) return;
  const Half* from = worker.operand(Op::logits, row);
  Half* to = kept + u64{row * worker.launch.step.burst + worker.current().iteration} * kPitch;
  const u32 begin = slice * Op::kSpan;
  worker.for_each_index<kPerVector>(begin, min(begin + Op::kSpan, kPitch), [&](u32 token) {
    *reinterpret_cast<uint4*>(to + token) = ptx::load(reinterpret_cast<const uint4*>(from + token));
  });
}

}  // namespace mpk
