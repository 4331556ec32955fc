// Flash-decoding (split-KV) cuts a row's past into splits, which different SMs can take. Attention
// writes a partial result for each split, and Merge joins them. The cut depends on the row's own
// length alone, so a row's bits do not depend on its neighbours in the batch.
#pragma once

#include "ptx/math.cuh"

namespace mpk {

// A split's partial result for one head has this many floats:
//
//     | normalised output: kHeadSize | log-sum-exp, in base 2: 1 | padding |
template <class Op>
constexpr int kPartialWidth = Op::kHeadSize + Op::kPartialExtra;

// This is the first position in the sliding window of a row's new token.
template <class Op>
__device__ u32 window_start(u32 past) {
  return Op::kWindow && past >= Op::kWindow ? past + 1 - Op::kWindow : 0;
}

// No split is empty, unless the row sees no past. The first begins on a whole slice, at or before
// the window, so that neighbouring positions are mostly cut alike. The last takes what is left.
template <class Op>
struct Splits {
  u32 length;  // Every split but the last has this many positions.
  u32 count;

  static __device__ u32 begin(u32 past) {
    const u32 start = window_start<Op>(past);
    return Op::kWindow > 1 ? start - start % Op::kSlicePositions : start;
  }

  __device__ explicit Splits(u32 past) : length(past - window_start<Op>(past)), count(1) {
    const u32 visible = length;
    if (Op::kMaxSplits == 1 || visible < Op::kSplitFrom) return;
    const u32 slices = ceil_div(visible, Op::kMaxSplits * Op::kSlicePositions);
    length = max(slices * Op::kSlicePositions, Op::kMinSpan);
    count = ceil_div(visible, length);
  }
};

}  // namespace mpk
