// Each row's choice of experts, from the router's logits. Every dispatcher works it out for itself,
// which saves a dependency. Both scores grow with the logit, so the choice needs only comparisons.
#pragma once

#include "runtime/dispatcher.cuh"

namespace mpk {

// A logit and its expert, which order as the choice does: of equal logits, the lower expert wins.
// All are above 0, which stands for no expert.
struct Key {
  u32 bits;

  static __device__ Key of(Half logit, u32 expert) {
    const u32 order = logit & 0x8000 ? 0x10000 - logit : 0x8000 + logit;  // -0 equals 0
    return {order << 16 | (0xffff - expert)};
  }

  __device__ u32 expert() const { return ~bits & 0xffff; }

  __device__ float logit() const {
    const u32 order = bits >> 16;
    return ptx::widen(order < 0x8000 ? 0x10000 - order : order - 0x8000);
  }
};

__device__ inline u32 bits_below(u32 bits, u32 place) { return __popc(bits & ((1u << place) - 1)); }

// The rows that chose an expert.
struct Takers {
  u32 rows;
  Choice choice;  // of this lane's row

  __device__ u32 count() const { return __popc(rows); }

  // Into the dispatcher's next item, from choice `first` on.
  __device__ void list(Dispatcher& dispatcher, u32 first) const {
    dispatcher.await_free_entry();
    if (rows >> choice.row & 1) dispatcher.choices()[first + bits_below(rows, choice.row)] = choice;
  }
};

template <class Op>
struct Routing {
  static constexpr int kPerLane = ceil_div(Op::kExperts, 32);
  static constexpr int kRowsAtOnce = kPerLane > 4 ? 2 : 4;  // their reductions overlap

  const u32 lane;
  Key picks[Op::kTopK] = {};  // of this lane's row, best first; an idle row picks none
  float total = 1;            // what that row's scores are divided by
  u32 chosen[kPerLane] = {};  // a bit an expert, over all rows

  // From the logits in this slot. `meanwhile` runs after each poll that misses them.
  template <class Meanwhile>
  __device__ Routing(Dispatcher& dispatcher, int slot, Meanwhile meanwhile)
      : lane(dispatcher.lane) {
    const bool is_live = lane < dispatcher.rows() && dispatcher.shared.rows[lane].slot >= 0;
#pragma unroll 1
    for (u32 first = 0; first < dispatcher.rows(); first += kRowsAtOnce) {
      Half logits[kRowsAtOnce][kPerLane] = {};
      fetch(dispatcher, slot, first, logits, meanwhile);
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) pick(logits[i], is_live && lane == first + i);
    }
#pragma unroll
    for (int word = 0; word < kPerLane; ++word) {
#pragma unroll
      for (const Key key : picks) chosen[word] |= (key.expert() / 32 == word) << key.expert() % 32;
      chosen[word] = __reduce_or_sync(kAllLanes, chosen[word]);
    }
  }

  __device__ u32 experts() const {
    u32 count = 0;
#pragma unroll
    for (const u32 word : chosen) count += __popc(word);
    return count;
  }

  // Of the chosen experts, in ascending order.
  __device__ u32 expert(u32 nth) const {
    u32 found = 0;
#pragma unroll
    for (int word = 0; word < kPerLane; ++word) {
      if (chosen[word] >> lane & 1 && bits_below(chosen[word], lane) == nth)
        found = 32 * word + lane;
      nth -= __popc(chosen[word]);
    }
    return __reduce_max_sync(kAllLanes, found);
  }

  __device__ Takers takers(u32 expert) const {
    Choice choice{static_cast<u16>(expert), static_cast<unsigned char>(lane)};
    Key taken{};
#pragma unroll
    for (int rank = 0; rank < Op::kTopK; ++rank)
      if (picks[rank].expert() == expert) choice.rank = rank, taken = picks[rank];
    choice.weight = __fdividef(score(taken.logit(), picks[0].logit()), total);
    return {__ballot_sync(kAllLanes, taken.bits), choice};
  }

  // Only the weights need it, so the first experts start streaming without it.
  __device__ void renormalize() {
    total = 0;
#pragma unroll
    for (const Key key : picks) total += score(key.logit(), picks[0].logit());
  }

 private:
  __device__ bool holds(int word) const { return 32 * word + lane < Op::kExperts; }

  static __device__ float score(float logit, float best) {
    return Op::kSigmoid ? __fdividef(1, 1 + __expf(-logit)) : __expf(logit - best);
  }

  template <class Meanwhile>
  __device__ void fetch(const Dispatcher& dispatcher, int slot, u32 first,
                        Half (&logits)[kRowsAtOnce][kPerLane], Meanwhile meanwhile) const {
    dispatcher.poll([&] {
      Written written;
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i)
#pragma unroll
        for (int word = 0; word < kPerLane; ++word)
          if (first + i < dispatcher.rows() && holds(word))
            logits[i][word] = ptx::load(dispatcher.operand(slot, first + i) + 32 * word + lane);
#pragma unroll
      for (int i = 0; i < kRowsAtOnce * kPerLane; ++i)
        written.see(logits[i / kPerLane][i % kPerLane]);
      if (!__all_sync(kAllLanes, written.all())) meanwhile();
      return written.all();
    });
  }

  // Each lane sorts its own keys, and the best of the lanes' heads is taken kTopK times.
  __device__ void pick(const Half (&logits)[kPerLane], bool is_mine) {
    u32 keys[kPerLane + 1] = {};
#pragma unroll
    for (int word = 0; word < kPerLane; ++word) {
      if (holds(word)) keys[word] = Key::of(logits[word], 32 * word + lane).bits;
#pragma unroll
      for (int i = word; i > 0; --i) {
        const u32 lower = min(keys[i], keys[i - 1]);
        keys[i - 1] = max(keys[i], keys[i - 1]), keys[i] = lower;
      }
    }
#pragma unroll
    for (int rank = 0; rank < Op::kTopK; ++rank) {
      const Key best{__reduce_max_sync(kAllLanes, keys[0])};
      const bool was_head = keys[0] == best.bits;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) keys[i] = was_head ? keys[i + 1] : keys[i];
      if (is_mine) picks[rank] = best;
      if (rank == 0 && !Op::kSigmoid && !Op::kRenormalized) sum_scores(logits, best, is_mine);
    }
  }

  __device__ void sum_scores(const Half (&logits)[kPerLane], Key best, bool is_mine) {
    float sum = 0;
#pragma unroll
    for (int word = 0; word < kPerLane; ++word)
      if (holds(word)) sum += score(ptx::widen(logits[word]), best.logit());
    sum = ptx::warp_sum(sum);
    if (is_mine) total = sum;
  }
};

}  // namespace mpk
