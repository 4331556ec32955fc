// How attention cuts a row's past into splits. It depends on that row's length alone, so a
// row's result does not depend on its neighbours in the batch.
#pragma once

#include "ptx/math.cuh"

namespace mpk {

// A split's result for one head: its normalised output, then the base-2 log of its softmax sum.
template <class Op>
constexpr int kPartialWidth = Op::kHeadSize + Op::kPartialExtra;

template <class Op>
struct Splits {
  u32 span, count;  // none is empty, unless the row has no past

  __device__ explicit Splits(u32 past) : span(past), count(1) {
    if (Op::kMaxSplits == 1 || past < Op::kSplitFrom) return;
    span = max(ceil_div(past, Op::kMaxSplits * Op::kStagePositions) * Op::kStagePositions,
               Op::kMinSpan);
    count = ceil_div(past, span);
  }
};

}  // namespace mpk
