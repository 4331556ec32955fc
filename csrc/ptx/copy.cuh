// These copies from global memory are asynchronous. Addresses and sizes are multiples of 16 bytes,
// unless a name says otherwise.
//
// The TMA copies are one-dimensional (cp.async.bulk). They need no tensor map, so any tensor can
// be read in place. Only code under kHasTma may call them.
#pragma once

#include "ptx/barrier.cuh"
#include "ptx/registers.cuh"

// On sm_120 a copy to the cluster's space is a call. Compilers before CUDA 12.8 have only that one.
#if __CUDA_ARCH__ >= 1200
#define MPK_TMA_SPACE "shared::cta"
#else
#define MPK_TMA_SPACE "shared::cluster"
#endif

namespace mpk::ptx {

// This L2 policy is for data that a step reads once. Activations, counters and the program then
// stay in L2 while the weights pass through it.
__device__ inline u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline void tma_load(void* to, const void* from, u32 bytes, Barrier& full) {
  asm volatile("cp.async.bulk." MPK_TMA_SPACE
               ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes), "r"(full.address())
               : "memory");
}

__device__ inline void tma_load_evict_first(void* to, const void* from, u32 bytes, Barrier& full) {
  asm volatile("cp.async.bulk." MPK_TMA_SPACE
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
               "l"(from), "r"(bytes), "r"(full.address()), "l"(evict_first())
               : "memory");
}

__device__ inline void prefetch_l2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

__device__ inline void tma_prefetch_l2(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// One prefetch for each half of a cache line is faster than one for each line.
constexpr u32 kPrefetchBytes = 64;

// One thread prefetches the whole range.
__device__ inline void prefetch_l2(const void* from, u32 bytes) {
  if constexpr (kHasTma) {
    tma_prefetch_l2(from, bytes);
  } else {
#pragma unroll 1
    for (u32 i = 0; i < bytes; i += kPrefetchBytes) prefetch_l2(static_cast<const char*>(from) + i);
  }
}

// These are the relaxed accesses of memory.cuh, with the policy `evict_first`. They are not
// asynchronous.

__device__ inline uint4 load_evict_first(const uint4* from) {
  uint4 value;
  asm volatile("ld.relaxed.gpu.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from), "l"(evict_first()));
  return value;
}

__device__ inline uint2 load_evict_first(const uint2* from) {
  uint2 value;
  asm volatile("ld.relaxed.gpu.global.L2::cache_hint.v2.b32 {%0, %1}, [%2], %3;"
               : "=r"(value.x), "=r"(value.y)
               : "l"(from), "l"(evict_first()));
  return value;
}

__device__ inline void store_evict_first(uint4* to, uint4 value) {
  asm volatile("st.relaxed.gpu.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "l"(evict_first()));
}

__device__ inline void store_evict_first(uint2* to, uint2 value) {
  asm volatile("st.relaxed.gpu.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to),
               "r"(value.x), "r"(value.y), "l"(evict_first()));
}

// This is a place in shared memory for cp_async_16. ptxas 13.0 encodes an illegal instruction if it
// finds a warp-uniform term in the address of a copy with an L2 policy, so a shuffle hides those.
__device__ inline u32 cp_async_destination(void* to, u32 lane) {
  return __shfl_sync(0xffffffff, shared_address(to), lane);
}

// One thread copies 16 bytes, to a constant distance from a cp_async_destination.
// Barrier::track_cp_async makes a barrier wait for them.
__device__ inline void cp_async_16(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(evict_first())
               : "memory");
}

// This copy of 4 or 16 bytes has no L2 policy.
template <int kBytes>
__device__ void cp_async(const void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from),
               "n"(kBytes)
               : "memory");
}

// One thread copies a small array, and arrives at `full`, which also waits for the copy.
template <u32 kBytes>
__device__ void load_and_arrive(void* to, const void* from, Barrier& full) {
  if constexpr (kHasTma) {
    full.arrive_expect_tx(kBytes);
    tma_load(to, from, kBytes, full);
  } else {
#pragma unroll
    for (u32 i = 0; i < kBytes; i += 16)
      cp_async<16>(static_cast<char*>(to) + i, static_cast<const char*>(from) + i);
    full.track_cp_async();
    full.arrive();
  }
}

// The result is true in one lane. The compiler knows that, so the TMA copies that this lane issues
// need no loop over the lanes, and follow each other fast enough for rows of 1 KB.
__device__ inline bool elect_one() {
  u32 is_elected;
  if constexpr (kHasTma)
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
                 : "=r"(is_elected));
  else
    is_elected = lane() == 0;
  return is_elected;
}

}  // namespace mpk::ptx
