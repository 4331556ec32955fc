// These accesses to global memory have an explicit order. Their scope is one GPU, unless their
// names say otherwise.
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

// The rest have system scope, for memory that another GPU or the host also uses.

__device__ inline uint4 load_system(const uint4* from) {
  uint4 value;
  asm volatile("ld.relaxed.sys.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from));
  return value;
}

__device__ inline void store_system(u16* to, u16 value) {
  asm volatile("st.relaxed.sys.global.b16 [%0], %1;" ::"l"(to), "h"(value));
}

__device__ inline void store_system(uint4* to, uint4 value) {
  asm volatile("st.relaxed.sys.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w));
}

__device__ inline u32 load_acquire_system(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline void store_release_system(u32* flag, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// The fence gets the value to the host even if a trap follows.
template <u32 kOffset>
__device__ void store_to_host(void* base, uint4 value) {
  asm volatile("st.volatile.global.v4.u32 [%0+%1], {%2, %3, %4, %5}; fence.sc.sys;" ::"l"(base),
               "n"(kOffset), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

}  // namespace mpk::ptx
