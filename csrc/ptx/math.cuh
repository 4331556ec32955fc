// Arithmetic in the model's dtype, warp reductions and tensor-core instructions.
// A u32 holds two values, the first in its low half.
#pragma once

#include "ptx/memory.cuh"

#if MPK_FLOAT16
#define MPK_HALF "f16"
#else
#define MPK_HALF "bf16"
#endif

namespace mpk {

using Half = u16;  // a bfloat16, or a float16
constexpr bool kFloat16 = MPK_FLOAT16;
constexpr u32 kAllLanes = 0xffffffff;

__host__ __device__ constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

template <class T>
__device__ void swap(T& a, T& b) {
  const T first = a;
  a = b, b = first;
}

namespace ptx {

// Volatile, or every body's lane arithmetic is hoisted out of the task loop and spills.
__device__ inline u32 lane() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 32;
}

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

__device__ inline float widen(Half value) {
  float result = __uint_as_float(u32{value} << 16);
  if constexpr (kFloat16) asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value));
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

__device__ inline u32 multiply_pairs(u32 a, u32 b) {
  u32 pair;
  asm("mul.rn." MPK_HALF "x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

__device__ inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn." MPK_HALF "x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// Of each half, as unsigned integers.
__device__ inline u32 max_halves(u32 a, u32 b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline u32 min_halves(u32 a, u32 b) {
  asm("min.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ inline float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Butterflies over the lanes that are kStride apart: they all end with the same bits.
template <int kStride = 1>
__device__ float warp_sum(float value) {
#pragma unroll
  for (int step = 16; step >= kStride; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kStride = 1>
__device__ float warp_max(float value) {
#pragma unroll
  for (int step = 16; step >= kStride; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// sums[16 x 8] += a[16 x 16] * b[16 x 8]. With r = lane / 4 and c = 2 * (lane % 4), a lane holds
//   a.x = a[r][c..], a.y = a[r + 8][c..], a.z = a[r][c + 8..], a.w = a[r + 8][c + 8..],
//   b0 = b[c..][r], b1 = b[c + 8..][r],
//   and sums = {[r][c], [r][c + 1], [r + 8][c], [r + 8][c + 1]}.
__device__ inline void mma(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." MPK_HALF "." MPK_HALF
      ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Of an 8 x 8 matrix in which a lane holds [r][c..].
__device__ inline u32 transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8 x 8 matrices from shared memory; lane i points at row i % 8 of matrix i / 8.
__device__ inline uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

__device__ inline uint4 load_transposed_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

}  // namespace ptx
}  // namespace mpk
