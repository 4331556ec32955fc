// One thread holds one channel of a causal depthwise convolution, for all of a request's rows.
//
// With a width of 4 and three rows, of which the previous step kept two:
//
//     state before   a  b  c  d  e        The history is b c d, and e was rejected.
//     `inputs`          b  c  d  x  y  z
//     state after          c  d  x  y  z
#pragma once

#include "state/elements.cuh"
#include "state/requests.cuh"

namespace mpk {

template <class Op>
class Convolution {
  using Stored = typename Op::ConvDtype;
  static constexpr int kHistory = Op::kConvWidth - 1;

  float weights[Op::kConvWidth];
  float inputs[kHistory + kMaxQueries];

  static __device__ const Half* weights_of(const Role& role, u32 channel) {
    return role.operand(Op::conv_weight) + channel * Op::kConvWidth;
  }

  static __device__ Stored* state_at(const Role& role, const StateRequest& request, u32 channel,
                                     u32 position) {
    // Within a block, 32 bits are enough.
    const u32 offset = channel * u32(role.stride(Op::conv_state, 1)) +
                       position * u32(role.stride(Op::conv_state, 2));
    return role.operand<Stored>(Op::conv_state, request.first_block) + offset;
  }

 public:
  static __device__ void prefetch(const Role& role, const StateRequest& request, u32 channel) {
    ptx::prefetch_l2(weights_of(role, channel));
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      ptx::prefetch_l2(state_at(role, request, channel, request.start + i));
  }

  // This needs none of the task's inputs. It has no branch, which would wait for the loads before
  // it.
  __device__ void load(const Role& role, const StateRequest& request, u32 channel) {
    const Half* row = weights_of(role, channel);
#pragma unroll
    for (int i = 0; i < Op::kConvWidth; ++i) weights[i] = Element<Half>::load(row + i);
#pragma unroll
    for (int i = 0; i < kHistory; ++i)
      inputs[i] = Element<Stored>::load(state_at(role, request, channel, request.start + i));
  }

  // Rows must come in order. An input is rounded first, so a later row sees what a later step will.
  __device__ float convolve(int nth, float input) {
    inputs[kHistory + nth] = Element<Stored>::as_stored(input);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Op::kConvWidth; ++i) sum = fmaf(weights[i], inputs[nth + i], sum);
    return sum;
  }

  // The request must have state, and all who need this channel's history must have loaded it.
  __device__ void store(const Role& role, const StateRequest& request, u32 channel) const {
#pragma unroll
    for (u32 i = 0; i < kHistory - 1 + kMaxQueries; ++i) {
      if (i < kHistory - 1 + request.rows)
        Element<Stored>::store(state_at(role, request, channel, i), inputs[i + 1]);
    }
  }
};

}  // namespace mpk
