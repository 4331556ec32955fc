// These accesses to global memory have an explicit order, at the scope of one GPU.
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

// Loads and stores are relaxed, so a reader may poll what another SM is writing. They bypass L1,
// of which little is left beside the ring. polling.cuh says what a load may see of a narrower
// store.
template <class T>
__device__ T load(const T* from) {
  T value;
  if constexpr (sizeof(T) == 2)
    asm volatile("ld.relaxed.gpu.global.b16 %0, [%1];" : "=h"(value) : "l"(from));
  else if constexpr (sizeof(T) == 4)
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];"
                 : "=r"(reinterpret_cast<u32&>(value))
                 : "l"(from));
  else if constexpr (sizeof(T) == 8)
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(from));
  else
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(from));
  return value;
}

template <class T>
__device__ void store(T* to, T value) {
  if constexpr (sizeof(T) == 2)
    asm volatile("st.relaxed.gpu.global.b16 [%0], %1;" ::"l"(to), "h"(value));
  else if constexpr (sizeof(T) == 4)
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to),
                 "r"(reinterpret_cast<u32&>(value)));
  else if constexpr (sizeof(T) == 8)
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(value));
  else
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x),
                 "r"(value.y), "r"(value.z), "r"(value.w));
}

}  // namespace mpk::ptx
