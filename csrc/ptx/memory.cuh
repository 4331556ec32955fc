// Global-memory accesses with an explicit order or cache behaviour.
#pragma once

#include "program.h"

namespace mpk::ptx {

__device__ inline u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

__device__ inline u32 load_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

__device__ inline void increment_release(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline void store_to_host(void* to, uint4 value) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4}; fence.sc.sys;" ::"l"(to),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// Reads through L2: little L1 is left beside the ring, and no activation is read twice.
template <class T>
__device__ T load(const T* from) {
  return __ldcg(from);
}

template <class T>
__device__ void store(T* to, T value) {
  __stcg(to, value);
}

}  // namespace mpk::ptx
