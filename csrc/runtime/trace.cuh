// The traced kernel records where each worker's time goes. Unless MPK_TRACE is defined, all of this
// compiles to nothing.
#pragma once

#include "ptx/clock.cuh"
#include "ptx/registers.cuh"

namespace mpk {

#ifdef MPK_TRACE
constexpr bool kTraced = true;
#else
constexpr bool kTraced = false;
#endif

// A stopwatch adds the cycles of its own lifetime to a total.
struct Stopwatch {
  u32& total;

  __device__ explicit Stopwatch(u32& total) : total(total) {
    if constexpr (kTraced) total -= ptx::cycles();
  }
  __device__ ~Stopwatch() {
    if constexpr (kTraced) total += ptx::cycles();
  }
};

struct Trace {
  u32 dependency_cycles = 0;
  u32 data_cycles = 0;

  // The start time goes to memory at once, so that it holds no registers through the task.
  __device__ void begin(Span* span) {
    if constexpr (kTraced) {
      dependency_cycles = 0;
      data_cycles = 0;
      if (ptx::lane() == 0) {
        span->begin_ns = ptx::nanoseconds();
        span->begin_cycle = ptx::cycles();
      }
    }
  }

  __device__ void end(Span* span) const {
    if constexpr (kTraced) {
      if (ptx::lane() == 0) {
        span->end_ns = ptx::nanoseconds();
        span->end_cycle = ptx::cycles();
        span->dependency_cycles = dependency_cycles;
        span->data_cycles = data_cycles;
      }
    }
  }
};

}  // namespace mpk
