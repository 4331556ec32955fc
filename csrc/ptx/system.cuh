// These accesses have system scope, for memory that another GPU or the host also uses.
#pragma once

#include "program.h"

namespace mpk::ptx {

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
__device__ inline void store_to_host(void* to, uint4 value) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4}; fence.sc.sys;" ::"l"(to),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

}  // namespace mpk::ptx
