// These are the keywords, types and functions of CUDA that csrc uses. This precedes the kernel.
#pragma once

#include "machine.h"

#define __CUDACC__
#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

// The kernel's `extern __shared__ Shared shared_memory[]` then declares a function of ptx.h.
#define shared_memory (*shared_memory_of_block())
#define threadIdx (uint2{emulator::here.thread})
#define blockIdx (uint2{emulator::here.block})

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

// Arithmetic. The standard headers would double the time of a build.

extern "C" {
float erff(float), exp2f(float), expf(float), fabsf(float), log1pf(float), log2f(float);
float logf(float), rintf(float), sqrtf(float), tanhf(float), ldexpf(float, int);
float fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
int ilogbf(float);
double cos(double), rint(double), sin(double);
}

template <class A, class B, class T = decltype(A{} + B{})>
inline T min(A a, B b) {
  return T(b) < T(a) || a != a ? T(b) : T(a);
}

template <class A, class B, class T = decltype(A{} + B{})>
inline T max(A a, B b) {
  return T(b) > T(a) || a != a ? T(b) : T(a);
}

#define memcpy __builtin_memcpy
#define __expf expf
#define __log2f log2f
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * (0 / b) : a / b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned __float2uint_rn(float x) {
  return x >= 0x1p32f ? ~0u : x > 0 ? unsigned(rintf(x)) : 0;
}
inline emulator::u64 __double2ull_ru(double x) { return x > 0 ? __builtin_ceil(x) : 0; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }

inline void sincospif(float x, float* sine, float* cosine) {
  constexpr double kPi = 3.141592653589793;
  *sine = sin(kPi * x), *cosine = cos(kPi * x);
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (emulator::u64{high} << 32 | low) << by % 32 >> 32;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const emulator::u64 bytes = emulator::u64{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selectors >> 4 * i) % 8 * 8 & 0xff) << 8 * i;
  return result;
}

// Memory and control. One lane runs at a time, so every operation is atomic.

template <class T, class U>
T atomicAdd(T* address, U value) {
  return (*address += value) - value;
}

inline unsigned atomicInc(unsigned* address, unsigned last) {
  const unsigned old = *address;
  *address = old >= last ? 0 : old + 1;
  return old;
}

inline emulator::u64 __cvta_generic_to_shared(const void* pointer) {
  emulator::require_shared(pointer, 0);
  return static_cast<const char*>(pointer) - emulator::here.shared;
}

inline void __trap() { emulator::fail("the kernel trapped"); }
inline void __nanosleep(unsigned) { emulator::poll(); }
inline void __syncthreads() { emulator::sync_threads(0, 0); }

// Collectives. A mask converts to this, which notes the line of the call.

struct AllLanes {
  int line;
  AllLanes(unsigned mask, int line = __builtin_LINE()) : line(line) {
    emulator::require(mask == ~0u, "only collectives of a whole warp are emulated");
  }
};

template <class T>
T __shfl_sync(AllLanes lanes, T value, unsigned source, unsigned width = 32) {
  emulator::u64 bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulator::shuffle(bits, threadIdx.x % 32 / width * width + source % width, lanes.line);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(AllLanes lanes, T value, unsigned mask) {
  return __shfl_sync(lanes, value, threadIdx.x ^ mask);
}

template <class T>
T __shfl_up_sync(AllLanes lanes, T value, unsigned by) {
  return __shfl_sync(lanes, value, threadIdx.x - (threadIdx.x % 32 >= by ? by : 0));
}

template <class T>
T __shfl_down_sync(AllLanes lanes, T value, unsigned by) {
  return __shfl_sync(lanes, value, threadIdx.x + (threadIdx.x % 32 + by < 32 ? by : 0));
}

// Flipping the sign bit orders signed values as unsigned ones.
template <class T>
T reduce_in_order(emulator::Reduction reduction, AllLanes lanes, T value) {
  const unsigned sign = T(-1) < 0 ? 1u << 31 : 0;
  return emulator::reduce(reduction, value ^ sign, lanes.line) ^ sign;
}

auto __reduce_min_sync(AllLanes lanes, auto x) {
  return reduce_in_order(emulator::kMin, lanes, +x);
}
auto __reduce_max_sync(AllLanes lanes, auto x) {
  return reduce_in_order(emulator::kMax, lanes, +x);
}

auto __reduce_add_sync(AllLanes lanes, auto x) -> decltype(+x) {
  return emulator::reduce(emulator::kAdd, x, lanes.line);
}

inline unsigned __reduce_or_sync(AllLanes lanes, unsigned x) {
  return emulator::reduce(emulator::kOr, x, lanes.line);
}

inline unsigned __ballot_sync(AllLanes lanes, int holds) {
  return __reduce_or_sync(lanes, unsigned{holds != 0} << threadIdx.x % 32);
}

inline int __any_sync(AllLanes lanes, int holds) { return __ballot_sync(lanes, holds) != 0; }
inline int __all_sync(AllLanes lanes, int holds) { return emulator::all(holds, lanes.line); }

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::sync_warp(AllLanes(mask, line).line);
}
