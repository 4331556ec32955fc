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

// All lanes must pass the same value to these two. Before sm_90 the compiler does not know that a
// shuffle gives all lanes the same, and a loop that depends on one spoils its proof of convergence
// (see Worker::for_each_index). It does know that of a reduction.
__device__ inline u32 uniform(u32 value) {
  return MPK_SM >= 90 ? value : __reduce_or_sync(0xffffffff, value);
}

// The compiler keeps the result in a register, and does not compute it again.
__device__ inline u32 kept(u32 value) {
  return MPK_SM >= 90 ? __shfl_sync(0xffffffff, value, 0) : uniform(value);
}

// On Blackwell, a `trap` keeps the compiler from using the registers that setmaxnreg gives. A
// breakpoint is the same machine instruction.
__device__ inline void trap() {
#if __CUDA_ARCH__ >= 1000
  asm volatile("brkpt; exit;");
#else
  __trap();
#endif
}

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
