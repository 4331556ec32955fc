// The workers hold one value head's state S, of [value size][key size], in their registers. Eight
// lanes share each row of S, and each has quads of its columns:
//
//     column   0..3   4..7  ...  28..31 | 32..35  ...
//     lane       0      1   ...     7   |    0    ...       Lanes 8 to 15 have the next row.
//     quad     <---------- 0 ---------> | <---- 1 ...
//
// A token's output needs only two products with the old S, so it need not wait for the new one:
//
//     change = beta * (v - kept * S k)
//     output = kept * S q + change * (k . q)
//     new S  = kept * S + change k^T
//
// Every rounding is spelled out, so a row has the same bits in all kernels and at any draft depth.
#pragma once

#include "state/elements.cuh"

namespace mpk {

template <class Op>
class DeltaRule {
  using Stored = typename Op::StateDtype;
  static constexpr int kRowLanes = 8;
  static constexpr int kWarpRows = 32 / kRowLanes;
  static constexpr int kQuads = Op::kKeySize / (4 * kRowLanes);
  static constexpr int kRows =
      Op::kValueSize / (kWorkerWarps * kWarpRows);  // A thread has so many rows of S.

  float state[kRows][kQuads][4];
  // `respond` leaves these for `update`.
  float key[kQuads][4];
  float changes[kRows];
  float kept;

  static __device__ u32 row_of(const Worker& worker, int i) {
    return (worker.warp * kRows + i) * kWarpRows + worker.lane / kRowLanes;
  }

  static __device__ u32 column_of(const Worker& worker, int quad) {
    return 4 * (kRowLanes * quad + worker.lane % kRowLanes);
  }

  // This calls `visit(address, quad)`. All addresses are constant distances from the first.
  template <class T, class Visit>
  __device__ void for_each_quad(const Worker& worker, T* head, Visit visit) {
    T* first = head + (row_of(worker, 0) * Op::kKeySize + column_of(worker, 0));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad)
        visit(first + (i * kWarpRows * Op::kKeySize + quad * 4 * kRowLanes), state[i][quad]);
    }
  }

  static __device__ void read(const Worker& worker, const float* from, float (&to)[kQuads][4]) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float4 four = *reinterpret_cast<const float4*>(from + column_of(worker, quad));
      to[quad][0] = four.x;
      to[quad][1] = four.y;
      to[quad][2] = four.z;
      to[quad][3] = four.w;
    }
  }

  // All of a row's lanes get the same bits.
  static __device__ float dot(const float (&a)[kQuads][4], const float (&b)[kQuads][4]) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < 4 * kQuads; ++j) sum = fmaf(a[j / 4][j % 4], b[j / 4][j % 4], sum);
#pragma unroll
    for (int mask = 1; mask < kRowLanes; mask *= 2) sum += __shfl_xor_sync(kAllLanes, sum, mask);
    return sum;
  }

 public:
  static constexpr u32 kElements = Op::kValueSize * Op::kKeySize;

  __device__ void load(const Worker& worker, const Stored* head) {
    for_each_quad(worker, head,
                  [](auto* from, auto& quad) { Element<Stored>::load_quad(from, quad); });
  }

  __device__ void store(const Worker& worker, Stored* head) {
    for_each_quad(worker, head,
                  [](auto* to, auto& quad) { Element<Stored>::store_quad(to, quad); });
  }

  // The vectors are in shared memory, and the output replaces the value. The L2 norms of the query
  // and the key are applied to the products, which saves a reduction before them.
  __device__ void respond(const Worker& worker, const float* raw_query, const float* raw_key,
                          float* value, float kept_share, float beta) {
    float query[kQuads][4];
    read(worker, raw_query, query);
    read(worker, raw_key, key);
    const float query_scale = __fmul_rn(rsqrtf(dot(query, query) + Op::kL2Epsilon), Op::kScale);
    const float key_scale = rsqrtf(dot(key, key) + Op::kL2Epsilon);
    const float overlap = dot(key, query);
    kept = kept_share;

    float outputs[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float error =
          fmaf(-__fmul_rn(kept, key_scale), dot(state[i], key), value[row_of(worker, i)]);
      changes[i] = __fmul_rn(__fmul_rn(beta, key_scale), error);
      const float sum = fmaf(kept, dot(state[i], query), __fmul_rn(changes[i], overlap));
      outputs[i] = __fmul_rn(sum, query_scale);
    }

    __syncwarp();  // The warp has read its values.
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (worker.lane % kRowLanes == 0) value[row_of(worker, i)] = outputs[i];
    }
  }

  // This takes in the token that was last responded to. A later row finds S as a later step would.
  __device__ void update() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * kQuads; ++j) {
        float& element = state[i][j / 4][j % 4];
        element = fmaf(changes[i], key[j / 4][j % 4], __fmul_rn(kept, element));
        if constexpr (kMaxQueries > 1) element = Element<Stored>::as_stored(element);
      }
    }
  }
};

}  // namespace mpk
