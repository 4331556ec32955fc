// The loader gathers an item's cached positions into ring stages, whose layout kv_cache.cuh shows.
// It copies by cp.async, since one key is too small for a TMA copy.
#pragma once

#include "attention/kv_cache.cuh"
#include "attention/splits.cuh"
#include "runtime/loader.cuh"

namespace mpk {

template <class Op>
class KvGather {
  using Cache = KvCache<Op>;
  static constexpr int kPositions = Cache::kPositions;
  static constexpr int kHeadBytes = Cache::kHeadBytes;

  // A group of 8, 16 or 32 lanes copies a position, in vectors of 16 bytes.
  static constexpr int kVectors = 2 * kHeadBytes / 16;
  static constexpr int kGroupLanes = kVectors > 16 ? 32 : kVectors > 8 ? 16 : 8;
  static constexpr int kLaneVectors = ceil_div(kVectors, kGroupLanes);
  // A group copies the positions whose offsets its own lanes hold.
  static constexpr int kGroupPositions = kPositions < kGroupLanes ? kPositions : kGroupLanes;
  static_assert(kPositions == 32 || kGroupLanes == 32);
  // A run of this many positions mostly lies in one KV block.
  static constexpr int kRun = kGroupPositions < 16 ? kGroupPositions : 16;

 public:
  __device__ KvGather(Loader& loader, const Item& item) : loader(loader), item(item) {
#pragma unroll
    for (int j = 0; j < kLaneVectors; ++j) {
      const int cache = column(j) < kHeadBytes ? Op::key_cache : Op::value_cache;
      caches[j] = loader.operand<char>(cache) + column(j) % kHeadBytes;
    }
  }

  __device__ void fill_stages() {
    for (u32 first = item.begin; first < item.end; first += Cache::kStagePositions) {
      const bool has_second = Cache::kSlices > 1 && first + kPositions < item.end;
      const i64 offset = locate_slice(first);
      const i64 second_offset = has_second ? locate_slice(first + kPositions) : 0;
      loader.cp_async_stage([&](char* stage) {
        copy_slice(stage, offset, item.end - first);
        if (has_second)
          copy_slice(stage + 2 * kHeadBytes, second_offset, item.end - first - kPositions);
      });
    }
  }

 private:
  Loader& loader;
  const Item& item;
  const u32 lane = loader.lane;
  const u32 block_size = Cache::block_size(loader);
  const i64 position_stride = Cache::kElementBytes * loader.stride(Op::key_cache, 2);
  const char* caches[kLaneVectors];  // The lane's vectors of the position at offset 0 are here.

  // Lane i holds entry first_entry + i of the row's block table.
  u32 first_entry = item.begin / block_size;
  int block_id = loader.current_item().kv_blocks[lane];

  // The lane's j-th vector is at this byte of a position's key and value.
  __device__ u32 column(int j) const { return (lane % kGroupLanes + kGroupLanes * j) * 16; }

  // Lane i gets the offset of the slice's position i. Slots before the window or past the end may
  // hold anything, even NaN, so the nearest position within stands in for them.
  __device__ i64 locate_slice(u32 first) {
    const u32 start = window_start<Op>(loader.shared.rows[item.row].past);
    const u32 position = min(max(first + lane, start), item.end - 1);
    const u32 entry = position / block_size;
    if (__any_sync(kAllLanes, entry >= first_entry + 32)) {
      first_entry = first / block_size;
      block_id = Cache::load_block_id(loader, item, first);
    }
    const int own_block = __shfl_sync(kAllLanes, block_id, entry - first_entry);
    return Cache::offset_of(loader, own_block, position % block_size);
  }

  __device__ void copy_slice(char* slice, i64 offset, u32 positions_left) const {
    char* own = slice + lane / kGroupLanes * kGroupLanes * Cache::kPitch + column(0);
    const u32 to = ptx::cp_async_destination(own, lane);
    const auto offset_at = [&](int i) { return __shfl_sync(kAllLanes, offset, i, kGroupLanes); };

    // A shuffle for each position would keep the loader from filling memory's bandwidth, so it
    // steps through each run by the stride if it can.
    const i64 run_start = __shfl_sync(kAllLanes, offset, 0, kRun);
    const bool is_in_run =
        lane >= kPositions || offset == run_start + lane % kRun * position_stride;
    if (__all_sync(kAllLanes, is_in_run)) {
#pragma unroll
      for (int run = 0; run < kGroupPositions; run += kRun) {
        const i64 start = kRun == kGroupLanes ? run_start : offset_at(run);
#pragma unroll
        for (int i = 0; i < kRun; ++i) copy_position(to, run + i, start + i * position_stride);
      }
    } else {
      const int count = Cache::kPadsSlices ? kGroupPositions : min(positions_left, kGroupPositions);
#pragma unroll 8
      for (int i = 0; i < count; ++i) copy_position(to, i, offset_at(i));
    }
  }

  // The group's first position goes to `to`, and this is its i-th.
  __device__ void copy_position(u32 to, int i, i64 offset) const {
#pragma unroll
    for (int j = 0; j < kLaneVectors; ++j) {
      if (kVectors % kGroupLanes == 0 || column(j) < 2 * kHeadBytes)
        ptx::cp_async_16(to + i * Cache::kPitch + 16 * kGroupLanes * j, caches[j] + offset);
    }
  }
};

}  // namespace mpk
