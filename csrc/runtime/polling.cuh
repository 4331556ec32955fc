// Dependencies through the data itself. Between iterations a polled buffer is all kUnwritten, and
// an iteration writes each element once, so a reader that sees anything else has the final value.
// That needs no fence, which would wait for all the weights in flight.
//
// kUnwritten is a NaN that arithmetic never gives: its NaNs have the sign bit clear.
#pragma once

#include "ptx/math.cuh"

namespace mpk {

constexpr u32 kUnwrittenPair = kUnwritten * 0x10001u;

// Whether everything that it was shown had been written. No other value has as high bits.
struct Written {
  u32 highest = 0;

  __device__ void see(Half value) { highest = ptx::max_halves(highest, value); }
  __device__ void see(float value) { see(static_cast<Half>(__float_as_uint(value) >> 16)); }
  __device__ void see(u32 pair) { highest = ptx::max_halves(highest, pair); }
  __device__ void see(uint4 pairs) { see(pairs.x), see(pairs.y), see(pairs.z), see(pairs.w); }

  __device__ bool all() const {
    return highest >> 16 != kUnwritten && static_cast<u16>(highest) != kUnwritten;
  }
};

// Converting a float16 would give kUnwritten the bits of any other NaN.
__device__ inline float widen_polled(Half value) {
  return kFloat16 && value == kUnwritten ? __uint_as_float(kUnwrittenPair) : ptx::widen(value);
}

// For bits that are copied and not computed. A NaN stays one.
__device__ inline uint4 never_unwritten(uint4 pairs) {
  const auto cap = [](u32 pair) { return ptx::min_halves(pair, kUnwrittenPair - 0x10001); };
  return {cap(pairs.x), cap(pairs.y), cap(pairs.z), cap(pairs.w)};
}

}  // namespace mpk
