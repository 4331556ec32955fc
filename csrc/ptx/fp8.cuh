// These functions convert to and from e4m3. Before sm_89 no instruction does, so they move bits.
#pragma once

#include "ptx/math.cuh"

namespace mpk::ptx {

#if MPK_SM >= 89

// Four e4m3 values become two pairs.
__device__ inline uint2 fp8_to_float16_pairs(u32 bytes) {
  uint2 pairs;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
  return pairs;
}

// This is the fastest widening. Its results are kFp8Shrinkage times too small.
constexpr float kFp8Shrinkage = 1;
__device__ inline uint2 fp8_to_shrunk_pairs(u32 bytes) { return fp8_to_float16_pairs(bytes); }

// The conversion saturates at the largest finite value.
__device__ inline unsigned char narrow_to_fp8(float value) {
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bytes) : "f"(value));
  return bytes;
}

#else

constexpr u32 kFp8NaN = 0x7f;

__device__ inline u32 multiply_float16_pairs(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// In a float16's fields, an e4m3 value is 2^8 times too small. The mask keeps or clears bit n.
//
//     the sign, and a byte of `lows`    s s s s s s s s n e e e e m m m
//     float16                           s n e e e e m m m 0 0 0 0 0 0 0
__device__ inline uint2 move_fp8_fields(u32 bytes, u32 lows, u32 mask) {
  const auto pair = [&](u32 selectors) { return permute_with_signs(lows, bytes, selectors) << 7; };
  return {pair(0xd1c0) & mask, pair(0xf3e2) & mask};
}

// A NaN reads as 480, since telling it apart would slow a step by 8%. So this is only for weights,
// which start-up has checked.
constexpr float kFp8Shrinkage = 256;
__device__ inline uint2 fp8_to_shrunk_pairs(u32 bytes) {
  return move_fp8_fields(bytes, bytes, 0xbf80bf80);
}

// Bit n is set for a NaN, which alone changes its sign if 1 is added. A negative NaN carries into
// the next byte, so a 448 beside it becomes a NaN too.
__device__ inline uint2 fp8_to_float16_pairs(u32 bytes) {
  constexpr u32 kShrinkages = 0x5c005c00;
  const u32 marked = bytes ^ ((bytes + 0x01010101) & 0x80808080);
  const auto [first, second] = move_fp8_fields(bytes, marked, 0xff80ff80);
  return {multiply_float16_pairs(first, kShrinkages), multiply_float16_pairs(second, kShrinkages)};
}

// Adding 2^20 times the value's power of two rounds it to three bits of mantissa, or to fewer if it
// is subnormal. The sum's low bits then count eighths of that power.
__device__ inline unsigned char narrow_to_fp8(float value) {
  const float magnitude = fminf(fabsf(value), 448);
  const u32 exponent = __float_as_uint(fmaxf(magnitude, 0x1p-6f)) >> 23;
  const u32 eighths = __float_as_uint(magnitude + __uint_as_float((exponent + 20) << 23)) % 32;
  const u32 sign = __float_as_uint(value) >> 24 & 0x80;
  return value != value ? kFp8NaN : sign | (8 * (exponent - (127 - 6)) + eighths);
}

#endif

__device__ inline float widen_fp8(unsigned char value) {
  return widen_float16(fp8_to_float16_pairs(value).x);
}

}  // namespace mpk::ptx
