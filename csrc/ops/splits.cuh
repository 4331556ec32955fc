// How attention cuts a row's past into splits. It depends on that row's length alone, so a
// row's result does not depend on its neighbours in the batch.
#pragma once

#include "ptx/math.cuh"

namespace mpk {

// A split's result for one head: its normalised output, then the base-2 log of its softmax sum.
template <class Op>
constexpr int kPartialWidth = Op::kHeadSize + Op::kPartialExtra;

// The first cached position in the window of a row's new token.
template <class Op>
__device__ u32 window_start(u32 past) {
  return Op::kWindow && past >= Op::kWindow ? past + 1 - Op::kWindow : 0;
}

template <class Op>
struct Splits {
  u32 span, count;  // none is empty, unless the row sees no past

  __device__ explicit Splits(u32 past) : span(past - window_start<Op>(past)), count(1) {
    const u32 seen = span;
    if (Op::kMaxSplits == 1 || seen < Op::kSplitFrom) return;
    span = max(ceil_div(seen, Op::kMaxSplits * Op::kStagePositions) * Op::kStagePositions,
               Op::kMinSpan);
    count = ceil_div(seen, span);
  }
};

}  // namespace mpk
