// Reads memory into shared memory and does nothing with it: the rate that no decoder can pass.
#include "ptx/copy.cuh"

struct Range {
  const char* start;
  mpk::u64 bytes;
};

extern "C" __global__ void stream(const Range range) {
  using namespace mpk;
  constexpr u32 kPiece = 16384, kInFlight = 8;
  struct Ring {
    char stages[kInFlight][kPiece];
    ptx::Barrier landed[kInFlight];
  };
  extern __shared__ __align__(128) Ring ring[];
  for (ptx::Barrier& barrier : ring->landed) barrier.init(1);
  ptx::fence_async_proxy();

  const u32 pieces = range.bytes / kPiece / gridDim.x;
  for (u32 i = 0; i < pieces + kInFlight; ++i) {
    ptx::Barrier& landed = ring->landed[i % kInFlight];
    while (!landed.has_passed(i / kInFlight % 2 ^ 1)) {
    }
    if (i >= pieces) continue;
    landed.arrive_expecting(kPiece);
    const char* piece = range.start + (u64{i} * gridDim.x + blockIdx.x) * kPiece;
    ptx::stream_bulk(ring->stages[i % kInFlight], piece, kPiece, landed);
  }
}
