// These functions convert and multiply values of the model's dtype, and reduce over a warp.
// A pair is two such values in one u32, with the first in the low 16 bits.
#pragma once

#include "ptx/memory.cuh"
#include "ptx/registers.cuh"

#if MPK_FLOAT16
#define MPK_HALF "f16"
#else
#define MPK_HALF "bf16"
#endif

namespace mpk {

using Half = u16;  // It holds a bfloat16 or a float16.
constexpr bool kFloat16 = MPK_FLOAT16;
constexpr u32 kAllLanes = 0xffffffff;
constexpr float kLog2E = 1.4426950408889634f;

__host__ __device__ constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

template <class T>
__device__ void swap(T& a, T& b) {
  const T first = a;
  a = b;
  b = first;
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

namespace ptx {

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

__device__ inline float widen(Half value) {
  float result = __uint_as_float(u32{value} << 16);
  if constexpr (kFloat16) asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
  return result;
}

__device__ inline float widen_float16(u16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
  return result;
}

__device__ inline float2 widen_pair(u32 pair) { return {widen(pair), widen(pair >> 16)}; }

__device__ inline Half narrow(float value) {
  Half result;
  asm("cvt.rn." MPK_HALF ".f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}

__device__ inline Half round_up_to_float16(float value) {
  Half result;
  asm("cvt.rp.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}

__device__ inline u32 narrow_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn." MPK_HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// These give what narrow() drops. The two together hold twice the bits of either.
__device__ inline Half narrow_remainder(float value) {
  return narrow(value - widen(narrow(value)));
}

__device__ inline u32 narrow_remainder_pair(float first, float second) {
  const float2 rounded = widen_pair(narrow_pair(first, second));
  return narrow_pair(first - rounded.x, second - rounded.y);
}

__device__ inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn." MPK_HALF "x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// This is __byte_perm, but a selector's top bit fills the byte with the sign of the selected one.
__device__ inline u32 permute_with_signs(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// The result is (a & mask) | b. With two constants, the compiler would take two instructions.
__device__ inline u32 and_or(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// This is one predicated instruction, where the compiler would select the bits first.
__device__ inline u32 flip_if(bool flips, u32 a, u32 bits) {
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p xor.b32 %0, %0, %1;}"
      : "+r"(a)
      : "r"(bits), "r"(u32{flips}));
  return a;
}

__device__ inline u32 narrow_pair_to_float16(float first, float second) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ inline u32 absolute_pair(u32 pair) {
  asm("abs." MPK_HALF "x2 %0, %0;" : "+r"(pair));
  return pair;
}

#if MPK_SM >= 90

__device__ inline u32 multiply_pairs(u32 a, u32 b) {
  u32 pair;
  asm("mul.rn." MPK_HALF "x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// Each 16-bit value of a pair is added on its own, as a signed integer, and a negative sum gives 0.
// None of `a` may be negative, and none of `b` positive.
__device__ inline u32 add_halves_from_zero(u32 a, u32 b) {
  asm("{add.s16x2 %0, %0, %1; max.s16x2 %0, %0, %2;}" : "+r"(a) : "r"(b), "r"(0));
  return a;
}

// These two compare each 16-bit value of a pair on its own, as an unsigned integer.
__device__ inline u32 max_halves(u32 a, u32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline u32 min_halves(u32 a, u32 b) {
  asm("min.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// These are two pairs of the model's dtype without signs. A NaN counts as the largest value.
__device__ inline u32 max_magnitudes(u32 a, u32 b) { return max_halves(a, b); }

#else  // These do the same with older instructions.

__device__ inline u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs(a, b, 0x80008000); }

// With a bias of 2^15, no sum carries into the next, and its top bit says whether it counts.
__device__ inline u32 add_halves_from_zero(u32 a, u32 b) {
  const u32 biased = a + (b ^ 0x80008000);
  return biased & permute_with_signs(biased, 0, 0xbb99) & 0x7fff7fff;
}

__device__ inline u32 max_magnitudes(u32 a, u32 b) {
  asm("max.NaN." MPK_HALF "x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline u32 min_halves(u32 a, u32 b) {
  return __byte_perm(min(a << 16, b << 16), min(a, b), 0x7632);
}

#endif

__device__ inline float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// These butterfly reductions join the lanes that are a multiple of kStride apart. All of those
// lanes end with the same bits.
template <int kStride = 1>
__device__ float warp_sum(float value) {
#pragma unroll
  for (int mask = 16; mask >= kStride; mask /= 2) value += __shfl_xor_sync(kAllLanes, value, mask);
  return value;
}

template <int kStride = 1>
__device__ float warp_max(float value) {
#pragma unroll
  for (int mask = 16; mask >= kStride; mask /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, mask));
  return value;
}

}  // namespace ptx

// A u64 holds four values, with the first in its low 16 bits.
__device__ inline u64 narrow_four(const float (&values)[4]) {
  return u64{ptx::narrow_pair(values[2], values[3])} << 32 | ptx::narrow_pair(values[0], values[1]);
}

__device__ inline float widen_nth(u64 four, u32 n) { return ptx::widen(four >> 16 * n); }

}  // namespace mpk
