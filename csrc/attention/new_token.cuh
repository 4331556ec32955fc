// A row's own queries, key and value come from the activations, and not from the KV cache.
#pragma once

#include "attention/kv_cache.cuh"

namespace mpk {

// One warp holds a row's key and value for the task's KV head, and kHeads of its queries.
template <class Op, u32 kHeads>
struct NewToken {
  Head<Op> queries[kHeads];
  Head<Op> key;
  Head<Op> value;

  // This waits for them, and applies the QK norm and RoPE. Query i is that of head `head_of(i)`.
  template <class Warp, class HeadOf>
  __device__ NewToken(Warp& warp, u32 row, HeadOf head_of) {
    const u32 kv_head = KvCache<Op>::kv_head(warp);
    const auto load = [&](int operand, u32 head, u32 pitch = 0) {
      return Head<Op>::load(warp.operand(operand, row) + head * (pitch ? pitch : Op::kHeadSize));
    };
    Head<Op> query_norm{};
    Head<Op> key_norm{};
    Head<Op> cos_sin{};
    if constexpr (Op::query_norm != kAbsent) {
      query_norm = Head<Op>::load(warp.operand(Op::query_norm));
      key_norm = Head<Op>::load(warp.operand(Op::key_norm));
    }

    warp.poll([&] {
#pragma unroll
      for (u32 i = 0; i < kHeads; ++i) queries[i] = load(Op::query, head_of(i), Op::kQueryPitch);
      key = load(Op::key, kv_head);
      value = load(Op::value, kv_head);
      if constexpr (Op::rotary != kAbsent) {
        const float* angles = warp.template operand<float>(Op::rotary, row);
        cos_sin = Head<Op>::template load<Op::kRotaryWidth>(angles);
      }
      Written written;
#pragma unroll
      for (int j = 0; j < Head<Op>::kPerLane; ++j) {
#pragma unroll
        for (const Head<Op>& query : queries) written.see(query.at[j]);
        written.see(key.at[j]);
        written.see(value.at[j]);
        written.see(cos_sin.at[j]);
      }
      // The epilogue reads the gates again, and need not poll them.
      if constexpr (Op::kGatePitch > 0) {
#pragma unroll
        for (u32 i = 0; i < kHeads; ++i) {
          const Head<Op> gate = load(Op::gate, head_of(i), Op::kGatePitch);
#pragma unroll
          for (float element : gate.at) written.see(element);
        }
      }
      return written.all();
    });

#pragma unroll
    for (Head<Op>& query : queries) query = query.with_norm_and_rope(query_norm, cos_sin);
    key = key.with_norm_and_rope(key_norm, cos_sin);
    if constexpr (Op::kNormsValues) value = value.normalized_and_rounded(Op::kValueEpsilon);

    // Scale the queries by their position (see ops/position_scale.py).
    if constexpr (Op::kPositionBeta != 0) {
      const u32 periods = u32(warp.shared.rows[row].position) / Op::kPositionPeriod;
      const float scale = fmaf(Op::kPositionBeta / kLog2E, __log2f(1.f + periods), 1);
#pragma unroll
      for (Head<Op>& query : queries) query = query.scaled_and_rounded(scale);
    }
  }

  // The row then attends to what later tokens will read of it.
  __device__ void round_as_stored(typename KvCache<Op>::Scales scales) {
    key = KvCache<Op>::as_stored(key, scales.key);
    value = KvCache<Op>::as_stored(value, scales.value);
  }

  // Every tile of the KV head has this token, in each split. One warp of the first split is chosen,
  // and writes the cache if its tile is the first and the row is not idle.
  __device__ void append_if(bool is_chosen, const Role& role, u32 first_head, u32 row) const {
    const i64 slot = role.shared.rows[row].slot;
    if (Op::kAppends && is_chosen && first_head % Op::kGroupSize == 0 && slot >= 0)
      KvCache<Op>::append(role, row, slot, key, value);
  }
};

}  // namespace mpk
