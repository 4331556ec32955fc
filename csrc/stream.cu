// This kernel reads global memory and does nothing with it. Its rate is the bandwidth that no
// decoder can exceed.
#include "ptx/copy.cuh"

struct Range {
  const char* start;
  mpk::u64 bytes;
};

#if MPK_HAS_TMA

// One thread of each SM copies into shared memory.
extern "C" __global__ void stream(const Range range) {
  using namespace mpk;
  constexpr u32 kStageBytes = 16384;
  constexpr u32 kStages = MPK_SHARED_BYTES > 8 * kStageBytes ? 8 : 6;
  struct Ring {
    char stages[kStages][kStageBytes];
    ptx::Barrier full_barriers[kStages];
  };
  extern __shared__ __align__(128) Ring ring[];
  for (ptx::Barrier& full : ring->full_barriers) full.init(1);
  ptx::fence_async_proxy();

  const u32 copies = range.bytes / kStageBytes / gridDim.x;
  for (u32 i = 0; i < copies + kStages; ++i) {
    // A stage is free once its previous copy has landed. The last lap only waits for those.
    ptx::Barrier& full = ring->full_barriers[i % kStages];
    while (!full.try_wait(i / kStages % 2 ^ 1)) {
    }
    if (i >= copies) continue;
    full.arrive_expect_tx(kStageBytes);
    const char* from = range.start + (u64{i} * gridDim.x + blockIdx.x) * kStageBytes;
    ptx::tma_load_evict_first(ring->stages[i % kStages], from, kStageBytes, full);
  }
}

#else

// Each SM has 1,024 threads. The compiler would drop a load whose bits nothing could use.
extern "C" __global__ void __launch_bounds__(1024) stream(const Range range) {
  using namespace mpk;
  const uint4* vectors = reinterpret_cast<const uint4*>(range.start);
  constexpr int kInFlight = 4;
  const u64 threads = gridDim.x * blockDim.x;
  const u64 end = range.bytes / 16 - (kInFlight - 1) * threads;
  u32 bits = 0;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < end; i += kInFlight * threads) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j)
      loaded[j] = ptx::load_evict_first(vectors + i + j * threads);
#pragma unroll
    for (const uint4 vector : loaded) bits |= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  if (bits && !range.start) __trap();
}

#endif
