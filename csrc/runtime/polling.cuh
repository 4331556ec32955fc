// A task can wait for its input by polling the data itself. Between iterations every 16 bits of a
// polled buffer hold the sentinel, and an iteration writes each element once. So a reader that sees
// anything else has the final value. That needs no fence, which would wait for all the weights in
// flight.
//
// This relies on one behaviour of sm_90 that PTX does not promise. A producer may store 16 bits
// while a reader polls them within a load of 32 or 128, or the other way round. PTX calls that a
// mixed-size data race, and its memory model says nothing of a program that has one (PTX ISA,
// "Limitations on Mixed-size Data-races"). On sm_90 these relaxed accesses bypass L1 and meet in
// L2, where each aligned 16-bit element reads as either its old or its new bits. Readers check
// every element on its own, and assume no order between them. `vllm-mpk selftest` tries the same on
// any other GPU, and benchmarks/stress.py does so for longer.
//
// Accesses of one size are not free. The widest load of 16-bit elements is .v4.b16, which doubles
// the loads of a GEMM's input. Stores of 32 bits would put a shuffle into every epilogue.
#pragma once

#include "ptx/math.cuh"

namespace mpk {

constexpr u32 kSentinelPair = kSentinel * 0x10001u;

// The sentinel is a NaN, and PTX leaves open which NaN an instruction returns. Weights may hold any
// bits too. So every output goes through one of these, which turn the sentinel into the next NaN
// and change nothing else. Each is one integer minimum for each register.
__device__ inline u32 avoid_sentinel(u32 pair) {
  return ptx::min_halves(pair, kSentinelPair - 0x10001);
}

__device__ inline Half avoid_sentinel(Half value) { return avoid_sentinel(u32{value}); }

__device__ inline u64 avoid_sentinel(u64 four) {
  return u64{avoid_sentinel(static_cast<u32>(four >> 32))} << 32 |
         avoid_sentinel(static_cast<u32>(four));
}

__device__ inline uint4 avoid_sentinel(uint4 pairs) {
  return {avoid_sentinel(pairs.x), avoid_sentinel(pairs.y), avoid_sentinel(pairs.z),
          avoid_sentinel(pairs.w)};
}

// A float is a sentinel if its high 16 bits are one.
__device__ inline float avoid_sentinel(float value) {
  return __uint_as_float(ptx::min_halves(__float_as_uint(value), kSentinelPair - 0x10000));
}

// A poll shows this each value that it loads, and then asks whether all had been written.
class Written {
 public:
  __device__ void see(Half value) { see(u32{value}); }
  __device__ void see(float value) { see(static_cast<Half>(__float_as_uint(value) >> 16)); }
  __device__ void see(uint4 pairs) {
    see(pairs.x);
    see(pairs.y);
    see(pairs.z);
    see(pairs.w);
  }

#if MPK_SM >= 90
  // As an integer the sentinel is above every other value, so their maximum is enough.
  __device__ void see(u32 pair) { seen = ptx::max_halves(seen, pair); }
  __device__ void see(Written other) { see(other.seen); }
  __device__ bool all() const {
    return seen >> 16 != kSentinel && static_cast<u16>(seen) != kSentinel;
  }
#else
  // That maximum would take five instructions. Only the sentinel loses its top bit to adding 1.
  __device__ void see(u32 pair) { seen |= pair & ~(pair + 0x10001); }
  __device__ void see(Written other) { seen |= other.seen; }
  __device__ bool all() const { return !(seen & 0x80008000); }
#endif

 private:
  u32 seen = 0;
};

// The result is a sentinel exactly if the value is one. A bfloat16 keeps its bits, but converting
// a float16 may give any NaN.
__device__ inline float widen_polled(Half value) {
  if constexpr (!kFloat16) return ptx::widen(value);
  const float written = avoid_sentinel(ptx::widen(value));
  return value == kSentinel ? __uint_as_float(kSentinelPair) : written;
}

}  // namespace mpk
