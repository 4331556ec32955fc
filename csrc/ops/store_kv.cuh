// StoreKv appends each row's key and value to the paged KV cache, after the key's norm and RoPE. A
// tile is one KV head, and a warp takes a row. Any output only carries a dependency, and is not
// written.
#pragma once

#include "attention/kv_cache.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct StoreKv : Body {
  using Cache = KvCache<Op>;

  static __device__ void run(Worker& worker) {
    const u32 first_column = Cache::kv_head(worker) * Op::kHeadSize;
    const typename Cache::Scales scales = Cache::load_scales(worker);
    Head<Op> norm{};
    if constexpr (Op::key_norm != kAbsent) norm = Head<Op>::load(worker.operand(Op::key_norm));
    worker.await_inputs();
    const u32 part = Op::kPrecedesAttention ? worker.tile().part : 0;
    const u32 parts = Op::kPrecedesAttention ? worker.tile().parts : 1;
#pragma unroll 1
    for (u32 row = part * kWorkerWarps + worker.warp; row < worker.rows();
         row += parts * kWorkerWarps) {
      // Wait for the row's key, value and angles.
      Head<Op> key;
      Head<Op> value;
      Head<Op> cos_sin{};
      worker.poll([&] {
        key = Head<Op>::load(worker.operand(Op::key, row) + first_column);
        value = Head<Op>::load(worker.operand(Op::value, row) + first_column);
        if constexpr (Op::rotary != kAbsent) {
          const float* angles = worker.operand<float>(Op::rotary, row);
          cos_sin = Head<Op>::template load<Op::kRotaryWidth>(angles);
        }
        Written written;
#pragma unroll
        for (int j = 0; j < Head<Op>::kPerLane; ++j) {
          written.see(key.at[j]);
          written.see(value.at[j]);
          written.see(cos_sin.at[j]);
        }
        return written.all();
      });

      // Write the cache, unless the row is idle.
      key = Cache::as_stored(key.with_norm_and_rope(norm, cos_sin), scales.key);
      if constexpr (Op::kNormsValues) value = value.normalized_and_rounded(Op::kValueEpsilon);
      value = Cache::as_stored(value, scales.value);
      const i64 slot = worker.shared.rows[row].slot;
      if (slot >= 0) Cache::append(worker, row, slot, key, value);
      __syncwarp();
    }
  }
};

}  // namespace mpk
