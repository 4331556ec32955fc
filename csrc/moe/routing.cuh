// This is top-k routing: it finds each row's experts from the router's logits. Every SM's
// dispatcher works it out for itself, which saves a dependency. Softmax and sigmoid both grow with
// the logit, so the choice needs only comparisons.
#pragma once

#include "runtime/dispatcher.cuh"

namespace mpk {

// A key packs a logit and its expert so that one unsigned comparison orders them. Of equal logits,
// the lower expert wins. Every key is above 0, which stands for no expert.
//
//     bit 31                       16 15                     0
//         | 0x8000 + or - magnitude  |    0xffff - expert    |
struct ExpertKey {
  u32 bits;

  static __device__ ExpertKey of(Half logit, u32 expert) {
    const u32 order = logit & 0x8000 ? 0x10000 - logit : 0x8000 + logit;  // It makes -0 equal 0.
    return {order << 16 | (0xffff - expert)};
  }

  __device__ u32 expert() const { return ~bits & 0xffff; }

  __device__ float logit() const {
    const u32 order = bits >> 16;
    return ptx::widen(order < 0x8000 ? 0x10000 - order : order - 0x8000);
  }
};

__device__ inline u32 count_bits_below(u32 mask, u32 bit) {
  return __popc(mask & ((1u << bit) - 1));
}

// A softmax's score has yet to be divided by the sum of all.
template <class Op>
__device__ float routing_score(float logit, float max_logit) {
  return Op::kSigmoid ? __fdividef(1, 1 + __expf(-logit)) : __expf(logit - max_logit);
}

// These are the rows that chose one expert.
struct RoutedRows {
  u32 mask;       // Bit i stands for row i.
  Choice choice;  // Lane i holds the choice of row i.

  __device__ u32 count() const { return __popc(mask); }

  // This writes their choices into the list of the dispatcher's next item, from index `first` on.
  __device__ void append_choices(Dispatcher& dispatcher, u32 first) const {
    dispatcher.acquire_entry();
    if (mask >> choice.row & 1)
      dispatcher.choices()[first + count_bits_below(mask, choice.row)] = choice;
  }
};

// While a row is routed, lane i holds the logits of experts i, i + 32 and so on. Afterwards lane i
// holds the top k of row i.
template <class Op>
struct Routing {
  static constexpr int kPerLane = ceil_div(Op::kExperts, 32);
  // These rows' warp reductions overlap, as far as the dispatcher's registers allow.
  static constexpr int kRowsAtOnce = kPerLane > 8
                                         ? 1
                                         : (kPerLane > 4 ? 2 : 4) / (Op::kTopK > 8 ? 2 : 1);

  const u32 lane;
  ExpertKey top_k[Op::kTopK] = {};  // The best comes first. An idle row has none.
  float denominator = 1;            // The row's scores are divided by this.
  u32 active[kPerLane] = {};        // Bit i of word j is set if any row chose expert 32 j + i.

  // The logits are in operand `id`. `while_waiting` runs after each poll that misses them.
  template <class WhileWaiting>
  __device__ Routing(Dispatcher& dispatcher, int id, WhileWaiting while_waiting)
      : lane(dispatcher.lane) {
    // Select each row's top k.
    const bool is_live = lane < dispatcher.rows() && dispatcher.shared.rows[lane].slot >= 0;
#pragma unroll 1
    for (u32 first_row = 0; first_row < dispatcher.rows(); first_row += kRowsAtOnce) {
      Half logits[kRowsAtOnce][kPerLane] = {};
      await_logits(dispatcher, id, first_row, logits, while_waiting);
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i)
        select_top_k(logits[i], is_live && lane == first_row + i);
    }

    // Take the union of the rows' experts.
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
#pragma unroll
      for (const ExpertKey key : top_k) active[j] |= (key.expert() / 32 == j) << key.expert() % 32;
      active[j] = __reduce_or_sync(kAllLanes, active[j]);
    }
  }

  __device__ u32 num_active() const {
    u32 count = 0;
#pragma unroll
    for (const u32 word : active) count += __popc(word);
    return count;
  }

  // `index` counts the active experts in ascending order.
  __device__ u32 active_expert(u32 index) const {
    u32 found = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      if (active[j] >> lane & 1 && count_bits_below(active[j], lane) == index)
        found = 32 * j + lane;
      index -= __popc(active[j]);
    }
    return __reduce_max_sync(kAllLanes, found);
  }

  __device__ RoutedRows rows_of(u32 expert) const {
    Choice choice{static_cast<u16>(expert), static_cast<unsigned char>(lane)};
    ExpertKey key{};
#pragma unroll
    for (int i = 0; i < Op::kTopK; ++i) {
      if (top_k[i].expert() == expert) {
        choice.top_k_index = i;
        key = top_k[i];
      }
    }
    choice.weight = __fdividef(routing_score<Op>(key.logit(), top_k[0].logit()), denominator);
    return {__ballot_sync(kAllLanes, key.bits), choice};
  }

  // Only the down GEMM needs the choices' weights, so the gate-up GEMM starts without this.
  __device__ void renormalize() {
    denominator = 0;
#pragma unroll
    for (const ExpertKey key : top_k)
      denominator += routing_score<Op>(key.logit(), top_k[0].logit());
  }

 private:
  __device__ bool has_expert(int j) const { return 32 * j + lane < Op::kExperts; }

  template <class WhileWaiting>
  __device__ void await_logits(const Dispatcher& dispatcher, int id, u32 first_row,
                               Half (&logits)[kRowsAtOnce][kPerLane],
                               WhileWaiting while_waiting) const {
    dispatcher.poll([&] {
      Written written;
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) {
          if (first_row + i < dispatcher.rows() && has_expert(j))
            logits[i][j] = ptx::load(dispatcher.operand(id, first_row + i) + 32 * j + lane);
        }
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce * kPerLane; ++i)
        written.see(logits[i / kPerLane][i % kPerLane]);
      if (!__all_sync(kAllLanes, written.all())) while_waiting();
      return written.all();
    });
  }

  // The whole warp works on one row, and the lane that owns the row keeps the result.
  __device__ void select_top_k(const Half (&logits)[kPerLane], bool owns_row) {
    // Each lane sorts its own keys by insertion, best first. A zero ends its list.
    u32 keys[kPerLane + 1] = {};
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      if (has_expert(j)) keys[j] = ExpertKey::of(logits[j], 32 * j + lane).bits;
#pragma unroll
      for (int i = j; i > 0; --i) {
        const u32 lower = min(keys[i], keys[i - 1]);
        keys[i - 1] = max(keys[i], keys[i - 1]);
        keys[i] = lower;
      }
    }

    // Merge the lists: take the best of their first keys, and pop it from its lane.
#pragma unroll
    for (int i = 0; i < Op::kTopK; ++i) {
      const ExpertKey best{__reduce_max_sync(kAllLanes, keys[0])};
      const bool pops = keys[0] == best.bits;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) keys[j] = pops ? keys[j + 1] : keys[j];
      if (owns_row) top_k[i] = best;
      if (i == 0 && !Op::kSigmoid && !Op::kRenormalized) sum_all_scores(logits, best, owns_row);
    }
  }

  // A softmax that is not renormalised has all the experts in its denominator.
  __device__ void sum_all_scores(const Half (&logits)[kPerLane], ExpertKey best, bool owns_row) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      if (has_expert(j)) sum += routing_score<Op>(ptx::widen(logits[j]), best.logit());
    }
    sum = ptx::warp_sum(sum);
    if (owns_row) denominator = sum;
  }
};

}  // namespace mpk
