// These functions read the GPU's clocks, for traces and time-outs.
#pragma once

#include "program.h"

namespace mpk::ptx {

// All SMs share this clock, but it is coarse: it can advance by a quarter of a microsecond at once.
__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// These low bits of the same clock need only one register.
__device__ inline u32 nanoseconds_low() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

// Each SM has its own cycle counter, which wraps around every two seconds.
__device__ inline u32 cycles() {
  u32 now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
  return now;
}

}  // namespace mpk::ptx
