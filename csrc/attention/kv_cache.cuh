// This file reads and writes the engine's paged KV cache in place, for the KV head of a task.
//
// One warp takes in a slice of kPositions positions at a time. A ring stage holds one slice of a
// 16-bit cache, or two of an FP8 cache, side by side:
//
//                               <------------------ kPitch ------------------>
//     16 bits   position i      | key               | value             | 16 |
//     FP8       position i      | key     | value   | key     | value   | 16 |
//                               <---- slice 0 ----> <----- slice 1 ---->
//
// The 16 bytes of padding put the eight positions that an ldmatrix reads in different banks.
#pragma once

#include "attention/head.cuh"
#include "ptx/fp8.cuh"
#include "runtime/worker.cuh"

namespace mpk {

template <class Op>
struct KvCache {
  static constexpr int kHeadSize = Op::kHeadSize;
  static constexpr int kPositions = Op::kSlicePositions;
  static constexpr bool kIsFp8 = Op::key_scale != kAbsent;
  static constexpr int kElementBytes = kIsFp8 ? 1 : sizeof(Half);
  static constexpr int kHeadBytes = kHeadSize * kElementBytes;
  static constexpr int kSlices = sizeof(Half) / kElementBytes;
  static constexpr int kStagePositions = kSlices * kPositions;
  static constexpr int kPitch = kSlices * 2 * kHeadBytes + 16;
  // Slots past an item's end may hold NaN, so its last position stands in for them. The loader
  // repeats it, but in a wide step of decoding, which the loader bounds, the workers do.
  static constexpr bool kPadsSlices = !kWideSteps || kMaxQueries > 1;
  static_assert(kPositions <= 32, "a lane finds the address of each position");
  static_assert(kPositions * kPitch <= kStageBytes);

  static __device__ u32 kv_head(const Role& role) { return role.tile().begin / Op::kGroupSize; }

  // An FP8 cache holds each key and value over its head's scale.
  struct Scales {
    float key = 1;
    float value = 1;
  };

  static __device__ Scales load_scales(const Role& role) {
    if constexpr (kIsFp8)
      return {*role.operand<float>(Op::key_scale, kv_head(role)),
              *role.operand<float>(Op::value_scale, kv_head(role))};
    else
      return {};
  }

  // A layer has a block table of its own if the engine may keep it apart from the others.
  static __device__ const int* block_table(const Role& role, u32 row) {
    const Step& step = role.launch.step;
    if constexpr (Op::block_table != kAbsent)
      return role.operand<int>(Op::block_table, role.request_of(row));
    else
      return step.block_table + role.request_of(row) * step.block_table_stride;
  }

  // A layer with a block size of its own gets it as the last stride of its table.
  static __device__ u32 block_size(const Role& role) {
    if constexpr (Op::kHasOwnBlockSize)
      return role.stride(Op::block_table, 2);
    else
      return role.launch.step.block_size;
  }

  // Lane i gets the id of the i-th KV block from `position` on, or of the item's last.
  static __device__ int load_block_id(const Role& role, const Item& item, u32 position) {
    const u32 last = (max(item.end, 1) - 1) / block_size(role);
    return ptx::load(block_table(role, item.row) +
                     min(position / block_size(role) + role.lane, last));
  }

  // The key and value caches have the same strides, for [KV block][KV head][position in block].
  // The result is in bytes.
  static __device__ i64 offset_of(const Role& role, i64 block_id, u32 position_in_block) {
    return kElementBytes * (block_id * role.stride(Op::key_cache, 0) +
                            kv_head(role) * role.stride(Op::key_cache, 1) +
                            position_in_block * role.stride(Op::key_cache, 2));
  }

  // The result is what a later step will read of this key or value, without its scale.
  static __device__ Head<Op> as_stored(Head<Op> head, float scale) {
    if constexpr (kIsFp8) {
#pragma unroll
      for (float& x : head.at) x = ptx::widen_fp8(ptx::narrow_to_fp8(__fdividef(x, scale)));
    }
    return head;
  }

  // The key and the value come from as_stored. The row's slot refers to the step's block table. In
  // a layer's own table, the block's id differs. So does the position in it, if its size does.
  static __device__ void append(const Role& role, u32 row, i64 slot, const Head<Op>& key,
                                const Head<Op>& value) {
    const u32 block_size = KvCache::block_size(role);
    u32 block_id = u32(slot) / block_size;  // A slot fits in 32 bits, but an offset does not.
    if constexpr (Op::block_table != kAbsent)
      block_id = ptx::load(block_table(role, row) + role.shared.rows[row].past / block_size);
    const u32 position = Op::kHasOwnBlockSize ? role.shared.rows[row].past : u32(slot);
    const i64 offset = offset_of(role, block_id, position % block_size);
    store(key, role.operand<char>(Op::key_cache) + offset);
    store(value, role.operand<char>(Op::value_cache) + offset);
  }

  // The head comes from as_stored, so nothing is rounded.
  static __device__ void store(const Head<Op>& head, char* to) {
    if constexpr (kIsFp8)
      head.store(to, ptx::narrow_to_fp8);
    else
      head.store(reinterpret_cast<Half*>(to), ptx::narrow);
  }

  // This reads back what store wrote to shared memory.
  static __device__ Head<Op> load_stored(const char* from, u32 lane) {
    Head<Op> head;
#pragma unroll
    for (int j = 0; j < Head<Op>::kPerLane; ++j) {
      if constexpr (kIsFp8)
        head.at[j] = ptx::widen_fp8(from[lane + 32 * j]);
      else
        head.at[j] = ptx::widen(reinterpret_cast<const Half*>(from)[lane + 32 * j]);
    }
    return head;
  }
};

}  // namespace mpk
