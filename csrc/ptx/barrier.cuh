// These are the barriers among the warps of one SM: mbarriers, a named barrier, and a proxy fence.
#pragma once

#include "ptx/memory.cuh"

namespace mpk::ptx {

constexpr bool kHasTma = MPK_HAS_TMA;

// An mbarrier lives in shared memory. A phase completes when all of its arrivals and all of its
// expected bytes have come. An arrival releases, and a successful wait acquires, at CTA scope.
struct Barrier {
  u64 state;

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // A predicate costs less than a branch, and lets the compiler schedule other work around this.
  __device__ void arrive_if(bool arrives) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            address()),
        "r"(u32{arrives})
        : "memory");
  }

  // The phase stays open after this arrival, until TMA copies have delivered `bytes`.
  __device__ void arrive_expect_tx(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // The phase stays open until this thread's earlier cp.async copies have landed. The call does
  // not count as one of the phase's arrivals.
  __device__ void track_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // The result says whether the phase of this parity has completed. A fresh barrier is in phase 0,
  // so a wait for phase 1 succeeds at once.
  __device__ bool try_wait(u32 phase) {
    u32 completed;
    asm volatile(
#if MPK_SM >= 90
        "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
#else  // No instruction suspends the thread. A sleep between tests would cost up to 4%.
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
#endif
        "selp.u32 %0, 1, 0, p;}"
        : "=r"(completed)
        : "r"(address()), "r"(phase)
        : "memory");
    return completed;
  }

  // This says the same, but never suspends the thread to wait for the phase.
  __device__ bool test_wait(u32 phase) {
    u32 completed;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.u32 %0, 1, 0, p;}"
        : "=r"(completed)
        : "r"(address()), "r"(phase)
        : "memory");
    return completed;
  }

  __device__ u32 address() const { return shared_address(this); }
};

// This fence orders earlier ordinary accesses to shared memory before later TMA copies.
__device__ inline void fence_async_proxy() {
  if constexpr (kHasTma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Exactly kThreads threads must make this call. They meet at barrier 1, since __syncthreads has 0.
template <int kThreads>
__device__ void named_barrier_sync() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

}  // namespace mpk::ptx
