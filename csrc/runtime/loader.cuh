// The loader warp is the ring's producer, and the prefetcher warp runs ahead of it into L2. Both
// run a body's load(), so both walk the same sequence of stages as the workers do.
#pragma once

#include "ptx/copy.cuh"
#include "runtime/role.cuh"

namespace mpk {

// These are evenly spaced ranges of global memory. All sizes are in bytes.
struct Ranges {
  const char* first;
  u32 stride;
  u32 count;
  u32 bytes;

  // There are at most kMost. A branch for each would halve the rate of a full stage's copies.
  template <int kMost, class Visit>
  __device__ void for_each(Visit visit) const {
    const char* from = first;
    if (count == kMost) {
#pragma unroll
      for (int i = 0; i < kMost; ++i, from += stride) visit(i, from);
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i, from += stride) visit(i, from);
    }
  }
};

// A swizzle permutes the pieces of kBytes within each line of the banks, differently for
// neighbouring ranges. This offset of the range goes to the result. With 0 bytes, nothing moves.
template <int kBytes>
__device__ u32 swizzled(u32 offset, u32 range) {
  static_assert(kBytes == 0 || kStageBytes % kBankLineBytes == 0);
  return offset ^ range * kBytes % kBankLineBytes;
}

// The loader runs as far ahead as the ring allows, across tasks and iterations. It never waits for
// a task's dependencies, so it may read only what no task of this iteration writes. The one
// exception is in ops/prefill_attention.cuh.
//
// A loader of two warps fills each stage with both, so neither can be a lap away from the other.
struct Loader : Role {
  // Three stages in flight keep memory busy. A fourth only queues up ahead of the workers' reads,
  // which costs an H200 up to 8%. A wide GEMM's stages are often a quarter empty, and a stage by
  // cp.async takes longer to issue.
  static constexpr int kMostInFlight = kWideSteps ? 6 : ptx::kHasTma ? 3 : 5;
  static constexpr int kStagesInFlight = kStages < kMostInFlight ? kStages : kMostInFlight;
  // Workers that have yet to read this many stages are behind the loader.
  static constexpr int kBacklog = 4;

  u32 part = 0;  // It tells the loader's warps apart.
  // This state trails `ring` by kStagesInFlight. The stages before the first count as landed.
  PipelineState<kStages> oldest_in_flight{kStages - kStagesInFlight, 1};
  u32 issued_stages = 0;

  template <class Visit>
  __device__ void for_each_item(Visit visit) {
    Role::for_each_item(visit, /*is_loader=*/true);
  }

  // The warp fills the next stage with up to kMost ranges that land kPitch apart, with a swizzle
  // if there is no TMA. It first calls `copy_extras(stage, full)`, whose cp.async copies the full
  // barrier must track. Without TMA, it tracks them along with the ranges.
  template <int kMost, int kPitch, int kSwizzle, bool kIsNarrow, class CopyExtras>
  __device__ void load_stage(const Ranges& ranges, CopyExtras copy_extras) {
    char* stage = acquire_stage();
    if constexpr (kIsNarrow && ptx::kHasTma && kBacklog < kStages) yield_to_workers();
    ptx::Barrier& full = shared.full_barriers[ring.index];
    // The workers' reads of this stage, and any cp.async into it, used the generic proxy.
    ptx::fence_async_proxy();
    copy_extras(stage, full);
    if constexpr (ptx::kHasTma)
      copy_by_tma<kMost, kPitch>(ranges, stage, full);
    else
      copy_by_cp_async<kMost, kPitch, kSwizzle>(ranges, stage, full);
    ring.advance();
  }

  // This waits until the workers have released the stage that was filled so many before the next.
  __device__ void await_release(u32 age) const {
    const auto earlier = ring.before(age);
    await_barrier<kRingWait>(launch, shared.empty_barriers[earlier.index], earlier.phase);
  }

  // The warp fills the next stage by `copy(stage, full)`, which must arrive at the barrier once.
  template <class Copy>
  __device__ void fill_stage(Copy copy) {
    char* stage = acquire_stage();
    ptx::fence_async_proxy();
    copy(stage, shared.full_barriers[ring.index]);
    __syncwarp();
    ring.advance();
  }

  // The warp fills the next stage by the ptx::cp_async_16 calls that `copy(stage)` makes. This
  // suits a gather whose parts are too small for TMA.
  template <class Copy>
  __device__ void cp_async_stage(Copy copy) {
    char* stage = acquire_stage();
    if (part == 0) copy(stage);
    shared.full_barriers[ring.index].track_cp_async();
    arrive_as_warp(shared.full_barriers[ring.index]);
    ring.advance();
  }

 private:
  __device__ char* acquire_stage() {
    // Wait until the workers have read what the stage held in the previous lap, and until fewer
    // than kStagesInFlight stages are in flight. The two tests overlap.
    await_locally<kRingWait>(launch, [&] {
      const bool is_empty = shared.empty_barriers[ring.index].try_wait(ring.phase ^ 1);
      const bool has_landed =
          shared.full_barriers[oldest_in_flight.index].try_wait(oldest_in_flight.phase);
      return is_empty && has_landed;
    });
    oldest_in_flight.advance();

    if (kLookaheadStages) shared.issued_stages = ++issued_stages;
    return shared.stages[ring.index];
  }

  // These two start the copies, and arrive at the full barrier.

  template <int kMost, int kPitch>
  __device__ void copy_by_tma(const Ranges& ranges, char* stage, ptx::Barrier& full) {
    __syncwarp();
    if (ptx::elect_one()) {
      full.arrive_expect_tx(ranges.count * ranges.bytes);
      ranges.for_each<kMost>([&](int i, const char* from) {
        ptx::tma_load_evict_first(stage + i * kPitch, from, ranges.bytes, full);
      });
    }
    __syncwarp();
  }

  // One instruction copies a chunk, of which each lane has 16 bytes. In a full stage, only a chunk
  // that is not whole needs a test.
  template <int kMost, int kPitch, int kSwizzle>
  __device__ void copy_by_cp_async(const Ranges& ranges, char* stage, ptx::Barrier& full) {
    constexpr u32 kChunk = kLoaderWarps * 32 * 16;
    constexpr u32 kWholeChunks = kPitch / kChunk * kChunk;
    const u32 own = 16 * (32 * part + lane);
    const auto copy_range = [&](u32 to, const char* from, u32 certain_bytes) {
#pragma unroll
      for (u32 at = 0; at < kPitch; at += kChunk) {
        if (at < certain_bytes || at + own < ranges.bytes) ptx::cp_async_16(to + at, from + at);
      }
    };

    const char* from = ranges.first + own;
    if (ranges.count == kMost && ranges.bytes >= kWholeChunks) {
      const u32 to = ptx::cp_async_destination(stage + own, lane);
#pragma unroll
      for (int i = 0; i < kMost; ++i, from += ranges.stride)
        copy_range(swizzled<kSwizzle>(to, i) + i * kPitch, from, kWholeChunks);
    } else {
#pragma unroll 1
      for (u32 i = 0; i < ranges.count; ++i, from += ranges.stride) {
        char* to = stage + i * kPitch + swizzled<kSwizzle>(own, i);
        copy_range(ptx::cp_async_destination(to, lane), from, 0);
      }
    }
    full.track_cp_async();
    arrive_as_warp(full);
  }

  // Workers are slow to catch up on narrow weights. While they are behind, one stage fewer is in
  // flight, so that their activations come sooner. By cp.async that would cost 6%.
  __device__ void yield_to_workers() {
    const auto earlier = ring.before(kBacklog);
    if (__any_sync(kAllLanes, shared.empty_barriers[earlier.index].test_wait(earlier.phase)))
      return;
    await_locally<kRingWait>(launch, [&] {
      return shared.full_barriers[oldest_in_flight.index].try_wait(oldest_in_flight.phase);
    });
  }
};

// While a dependency holds the workers up, the ring fills and memory falls idle. The prefetcher
// then carries the stream of weights on into L2. It prefetches a stage only if the one
// kLookaheadStages before it has landed, and the loader has still not come to it.
struct Prefetcher : Role {
  static_assert(kLookaheadStages <= kStages);

  u32 stage = 0;  // It counts stages through the whole launch, as Shared::issued_stages does.

  // `ring` trails `stage` by kLookaheadStages. The stages before the first count as landed.
  __device__ Prefetcher(const Launch& launch, Shared& shared) : Role{launch, shared} {
    ring = {kStages - kLookaheadStages, 1};
  }

  template <int kMost>
  __device__ void prefetch_stage(const Ranges& ranges) {
    // Wait until the loader has started on the trailing stage.
    await_locally<kRingWait>(launch, [&] {
      const bool is_near = static_cast<int>(stage - shared.issued_stages) < kLookaheadStages;
      if (!is_near) __nanosleep(100);
      return is_near;
    });

    // Wait until the trailing stage has landed, unless the loader catches up first.
    await_locally<kRingWait>(launch, [&] {
      return is_issued() || shared.full_barriers[ring.index].try_wait(ring.phase);
    });

    if (__any_sync(kAllLanes, !is_issued())) prefetch<kMost>(ranges);
    __syncwarp();
    skip_stage();
  }

  __device__ void skip_stage() {
    ++stage;
    ring.advance();
  }

 private:
  template <int kMost>
  __device__ void prefetch(const Ranges& ranges) const {
    if constexpr (ptx::kHasTma) {
      if (ptx::elect_one())
        ranges.for_each<kMost>(
            [&](int, const char* from) { ptx::tma_prefetch_l2(from, ranges.bytes); });
    } else {
      // Each range has as many lanes, which take its pieces in turn.
      constexpr u32 kLanes = 32 / kMost;
      const char* from = ranges.first + u64{lane / kLanes} * ranges.stride;
#pragma unroll 1
      for (u32 first = 0; first < ranges.bytes; first += kLanes * ptx::kPrefetchBytes) {
        const u32 at = first + lane % kLanes * ptx::kPrefetchBytes;
        if (lane / kLanes < ranges.count && at < ranges.bytes) ptx::prefetch_l2(from + at);
      }
    }
  }

  __device__ bool is_issued() const { return static_cast<int>(shared.issued_stages - stage) > 0; }
};

}  // namespace mpk
