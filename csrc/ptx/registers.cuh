// These functions keep the kernel within its registers.
#pragma once

#include "program.h"

namespace mpk::ptx {

// The read is volatile. Otherwise the compiler hoists every body's lane arithmetic out of the task
// loop, and registers spill.
__device__ inline u32 lane() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 32;
}

// The compiler keeps the result in a register, and does not compute it again. All lanes must pass
// the same value.
__device__ inline u32 kept(u32 value) { return __shfl_sync(0xffffffff, value, 0); }

// These two move registers between warpgroups. All four warps of one must make the same call.
template <int kCount>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace mpk::ptx
