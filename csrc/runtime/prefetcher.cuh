// While a dependency holds the workers up, the ring fills and memory falls idle. The prefetcher
// then carries the stream on into L2. It walks the loader's sequence, and fetches a stage only if
// the one kLookahead before it has landed and the loader has still not come to it.
#pragma once

#include "runtime/roles.cuh"

namespace mpk {

struct Prefetcher : Role {
  u32 stage = 0;

  // Its ring cursor trails. The stages before the first count as landed.
  __device__ Prefetcher(const Launch& launch, Shared& shared) : Role{launch, shared} {
    ring = {kStages - kLookahead, 1};
  }

  __device__ void stream_rows(const void* row, u32 count, u32 bytes, u32) {
    await_block<kRingWait>(launch, [&] {
      const bool is_near = static_cast<int>(stage - shared.issued) < kLookahead;
      if (!is_near) __nanosleep(100);
      return is_near;
    });
    await_block<kRingWait>(
        launch, [&] { return is_issued() || shared.filled[ring.index].has_passed(ring.parity); });
    if (!is_issued() && lane < count) ptx::prefetch_to_l2(row, bytes);
    skip_stage();
  }

  __device__ void skip_stage() { ++stage, ring.advance(); }

 private:
  __device__ bool is_issued() const { return static_cast<int>(shared.issued - stage) > 0; }
};

}  // namespace mpk
