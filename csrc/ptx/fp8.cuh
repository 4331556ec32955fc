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

__device__ inline float widen_fp8(unsigned char value) {
  return widen_float16(fp8_to_float16_pairs(value).x);
}

#else

constexpr u32 kFp8NaN = 0x7f;

__device__ inline u32 multiply_float16_pairs(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// In a float16's fields, an e4m3 value is 2^8 times too small. A NaN reads as 480, since telling it
// apart would slow every weight down.
//
//     a byte, with its sign extended    s s s s s s s s s e e e e m m m
//     float16                           s 0 e e e e m m m 0 0 0 0 0 0 0
constexpr float kFp8Shrinkage = 256;
__device__ inline uint2 fp8_to_shrunk_pairs(u32 bytes) {
  const auto widen = [](u32 extended) { return extended << 7 & 0xbf80bf80; };
  return {widen(permute_with_signs(bytes, 0x9180)), widen(permute_with_signs(bytes, 0xb3a2))};
}

__device__ inline uint2 fp8_to_float16_pairs(u32 bytes) {
  constexpr u32 kShrinkages = 0x5c005c00;
  const auto [first, second] = fp8_to_shrunk_pairs(bytes);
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

__device__ inline float widen_fp8(unsigned char value) {
  const bool is_nan = (value & kFp8NaN) == kFp8NaN;
  return widen_float16(is_nan ? 0x7fff : fp8_to_float16_pairs(value).x);
}

#endif

}  // namespace mpk::ptx
