// Asynchronous copies from global to shared memory. Addresses and sizes are multiples of 16.
#pragma once

#include "ptx/barrier.cuh"

namespace mpk::ptx {

// For data that a step reads once. It keeps activations, counters and the program in L2.
__device__ inline u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline void copy_bulk(void* to, const void* from, u32 bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(landed.address())
      : "memory");
}

__device__ inline void stream_bulk(void* to, const void* from, u32 bytes, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(landed.address()), "l"(evict_first())
      : "memory");
}

__device__ inline void copy_16(void* to, const void* from) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
      "l"(from), "l"(evict_first())
      : "memory");
}

__device__ inline void prefetch_to_l2(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

}  // namespace mpk::ptx
