// This file reads and writes the engine's paged KV cache in place, for the KV head of a task.
//
// The loader gathers the cache into ring stages by cp.async, since one key is too small for a TMA
// copy. The padding puts the eight positions that an ldmatrix reads in different banks.
//
//                               <--------------- kPitch --------------->
//     position 0                | key: kHeadSize | value: kHeadSize | 8 |
//        ...
//     position kPositions - 1   | key            | value            | 8 |
#pragma once

#include "attention/head.cuh"
#include "runtime/loader.cuh"
#include "runtime/worker.cuh"

namespace mpk {

template <class Op>
struct KvCache {
  static constexpr int kHeadSize = Op::kHeadSize;
  static constexpr int kPositions = Op::kStagePositions;
  static constexpr int kPitch = 2 * kHeadSize + 8;
  static_assert(kPositions <= 32, "a lane finds the address of each position");
  static_assert(kPositions * kPitch * sizeof(Half) <= kStageBytes);

  // A layer has a block table of its own if the model's layers have different sliding windows.
  static __device__ const int* block_table(const Role& role, u32 row) {
    const Step& step = role.launch.step;
    if constexpr (Op::block_table != kAbsent)
      return role.operand<int>(Op::block_table, row);
    else
      return step.block_table + row * step.block_table_stride;
  }

  // Lane i gets the id of the i-th KV block from `position` on, or of the item's last.
  static __device__ int load_block_id(const Role& role, const Item& item, u32 position) {
    const Step& step = role.launch.step;
    const u32 last = (max(item.end, 1) - 1) / step.block_size;
    return ptx::load(block_table(role, item.row) +
                     min(position / step.block_size + role.lane, last));
  }

  // The key and value caches have the same strides, for [KV block][KV head][position in block].
  static __device__ i64 offset_of(const Role& role, i64 block_id, u32 position_in_block) {
    return block_id * role.stride(Op::key_cache, 0) +
           role.tile().begin / Op::kGroupSize * role.stride(Op::key_cache, 1) +
           position_in_block * role.stride(Op::key_cache, 2);
  }

  // This fills a stage for each kPositions positions of the item.
  static __device__ void load_item(Loader& loader, const Item& item) {
    // Half a warp or a whole one copies a position, in vectors of eight elements.
    constexpr int kPositionVectors = 2 * kHeadSize / 8;
    constexpr int kPositionLanes = kPositionVectors > 16 ? 32 : 16;
    constexpr int kLaneVectors = ceil_div(kPositionVectors, kPositionLanes);
    const u32 lane = loader.lane;
    const u32 block_size = loader.launch.step.block_size;

    // Find the columns of the stage that this lane copies, and the cache that each comes from.
    u32 columns[kLaneVectors];
    const Half* caches[kLaneVectors];
#pragma unroll
    for (int j = 0; j < kLaneVectors; ++j) {
      const u32 column = (lane % kPositionLanes + kPositionLanes * j) * 8;
      columns[j] = column;
      caches[j] =
          loader.operand(column < kHeadSize ? Op::key_cache : Op::value_cache) + column % kHeadSize;
    }

    // Lane i holds entry first_entry + i of the row's block table.
    u32 first_entry = item.begin / block_size;
    int block_id = loader.current_item().kv_blocks[lane];
    for (u32 first = item.begin; first < item.end; first += kPositions) {
      // Lane i finds the offset of the stage's position i. Slots past the end may hold anything,
      // even NaN, so the last position stands in for them.
      const u32 position = min(first + lane, item.end - 1);
      const u32 entry = position / block_size;
      if (__any_sync(kAllLanes, entry >= first_entry + 32)) {
        first_entry = first / block_size;
        block_id = load_block_id(loader, item, first);
      }
      const i64 offset = offset_of(loader, __shfl_sync(kAllLanes, block_id, entry - first_entry),
                                   position % block_size);

      // Copy the positions, one or two at a time.
      loader.cp_async_stage([&](char* stage) {
#pragma unroll 16
        for (int i = 0; i < kPositions * kPositionLanes / 32; ++i) {
          const int in_stage = i * (32 / kPositionLanes) + lane / kPositionLanes;
          Half* to = reinterpret_cast<Half*>(stage) + in_stage * kPitch + columns[0];
          const i64 from = __shfl_sync(kAllLanes, offset, in_stage);
#pragma unroll
          for (int j = 0; j < kLaneVectors; ++j) {
            if (kPositionVectors % kPositionLanes == 0 || columns[j] < 2 * kHeadSize)
              ptx::cp_async_16(to + 8 * kPositionLanes * j, caches[j] + from);
          }
        }
      });
    }
  }

  // The row's slot refers to the step's block table. In a layer's own table, the position in the
  // block is the same, and only the block's id differs.
  static __device__ void append(Worker& worker, u32 row, i64 slot, const Head<Op>& key,
                                const Head<Op>& value) {
    const u32 block_size = worker.launch.step.block_size;
    u32 block_id = u32(slot) / block_size;  // A slot fits in 32 bits, but an offset does not.
    if constexpr (Op::block_table != kAbsent)
      block_id = ptx::load(block_table(worker, row) + worker.shared.rows[row].past / block_size);
    const i64 offset = offset_of(worker, block_id, u32(slot) % block_size);
    key.store(worker.operand(Op::key_cache) + offset);
    value.store(worker.operand(Op::value_cache) + offset);
  }
};

}  // namespace mpk
