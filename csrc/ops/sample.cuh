// Sample draws each row's token. All workers of an SM take one row together, and the tile's parts
// take the rows round-robin.
//
// A row without a filter needs only the highest of PartialArgmax's keys. Min-p, top-k and top-p
// each keep the keys from some threshold up, so nothing is sorted: a radix select finds the
// threshold exactly, and the sample is the kept key that is highest with noise. Counts and
// probability masses are integers, so the order of the atomics cannot change a result.
#pragma once

#include "runtime/body.cuh"
#include "sampling/adjust.cuh"
#include "sampling/logits.cuh"

namespace mpk {

template <class Op>
struct Sample : Body {
  static constexpr u32 kThreads = kWorkerWarps * 32;
  static constexpr u32 kSlices = ceil_div(Op::kVocabulary, Op::kSpan);
  static_assert(kSlices <= kThreads, "a thread holds each slice's highest key");
  static_assert(Op::kVocabulary <= kTokenMask + 1);

  // The radix select makes a pass over the candidates for each digit of a key.
  static constexpr u32 kDigitBits = kHasSmallScratch ? 9 : 12;
  static constexpr u32 kBins = 1 << kDigitBits;
  static constexpr u32 kThreadBins = kBins / kThreads;
  static constexpr u32 kShortlistSize = 384;

  // The likeliest token has this mass. One that is e^22 times less likely has less than one unit.
  static constexpr float kMaxMass = 0x1p31f;
  static constexpr float kNegligibleLogRatio = -22;

  struct Scratch {
    // The histogram's 64-bit sums come in two words, since only 32-bit atomics are native.
    alignas(16) u32 bins_low[kBins];
    alignas(16) u32 bins_high[kBins];
    SortKey shortlist[kShortlistSize];
    SortKey slice_maxes[kSlices];
    u64 per_warp[kWorkerWarps];
    u64 found_bin;  // These two are find_bin's results.
    u64 needed_in_bin;
    u32 num_shortlisted;
    u32 num_kept_slices;
    u16 kept_slices[kSlices];
  };

  // The candidates are the keys from `threshold` up. They are read from the shortlist if they all
  // fit there, and otherwise from the slices that hold any.
  template <class Logit>
  struct Candidates {
    Worker& worker;
    const Logit* logits;
    SortKey max_key;
    SortKey threshold;
    bool is_shortlisted;

    template <class Visit>
    __device__ void for_each(Visit visit) const {
      const Scratch& scratch = worker.scratch<Scratch>();
      const auto visit_if_kept = [&](SortKey key) {
        if (key >= threshold) visit(key);
      };
      if (is_shortlisted) {
        worker.for_each_index<1, kWorkerWarps>(0, scratch.num_shortlisted,
                                               [&](u32 i) { visit_if_kept(scratch.shortlist[i]); });
      } else {
        for (u32 i = worker.warp; i < scratch.num_kept_slices; i += kWorkerWarps)
          for_each_key<Op>(logits, scratch.kept_slices[i], worker.lane, visit_if_kept);
      }
    }
  };

  static __device__ u32 thread(const Worker& worker) { return 32 * worker.warp + worker.lane; }

  // The result holds the value of each warp's last lane.
  static __device__ const u64* exchange(Worker& worker, u64 value) {
    worker.sync();  // All earlier reads of the scratch space are over.
    if (worker.lane == 31) worker.scratch<Scratch>().per_warp[worker.warp] = value;
    worker.sync();  // Every warp's value is stored.
    return worker.scratch<Scratch>().per_warp;
  }

  static __device__ SortKey max_over_workers(Worker& worker, SortKey key) {
    return warp_max_key(exchange(worker, warp_max_key(key))[worker.lane % kWorkerWarps]);
  }

  // This sets a first threshold, from the slices' highest keys alone. Thread i has that of slice i.
  template <class Logit>
  static __device__ void prune(Candidates<Logit>& candidates, const Sampling& sampling,
                               SortKey slice_max) {
    // Apply min-p. Under top-p, also drop the tokens that have no mass.
    Worker& worker = candidates.worker;
    Scratch& scratch = worker.scratch<Scratch>();
    const float log_ratio = fmaxf(logf(sampling.min_p),
                                  sampling.top_p < 1 ? kNegligibleLogRatio : ptx::minus_infinity());
    const float min_logit = logit_of<Logit>(candidates.max_key) + sampling.temperature * log_ratio;
    candidates.threshold = min(candidates.max_key, lowest_key_from<Logit>(min_logit));
    if (thread(worker) < kSlices) scratch.slice_maxes[thread(worker)] = slice_max;
    if (thread(worker) == 0) scratch.num_shortlisted = scratch.num_kept_slices = 0;
    worker.sync();  // The slices' keys are stored, and the counts are zero.

    // Bound top-k. The k best slices have k keys at or above the k-th one's highest.
    if (sampling.top_k && sampling.top_k <= kSlices) {
      u32 better = 0;
#pragma unroll 4
      for (u32 slice = 0; slice < kSlices; ++slice)
        better += scratch.slice_maxes[slice] > slice_max;
      const bool is_kth = better + 1 == sampling.top_k;
      candidates.threshold =
          max(candidates.threshold, max_over_workers(worker, is_kth ? slice_max : 0));
    }

    // List the slices that hold any candidate.
    if (thread(worker) < kSlices && slice_max >= candidates.threshold)
      scratch.kept_slices[atomicAdd(&scratch.num_kept_slices, 1)] = thread(worker);
    worker.sync();  // That list is whole.

    // Copy the candidates to the shortlist. They are unlikely to fit if every slice has some.
    if (scratch.num_kept_slices == kSlices) return;
    candidates.for_each([&](SortKey key) {
      const u32 index = atomicAdd(&scratch.num_shortlisted, 1);
      if (index < kShortlistSize) scratch.shortlist[index] = key;
    });
    worker.sync();  // The shortlist and its count are whole.
    candidates.is_shortlisted = scratch.num_shortlisted <= kShortlistSize;
  }

  // This finds the bin in which the histogram, summed from its highest bin down, reaches
  // `goal(total)`, and how much of that bin is needed. Thread 0 has the highest bins.
  template <class Goal>
  static __device__ void find_bin(Worker& worker, Goal goal) {
    // Sum this thread's bins.
    Scratch& scratch = worker.scratch<Scratch>();
    const u32 first = kBins - (thread(worker) + 1) * kThreadBins;
    u64 bins[kThreadBins];
    u64 own = 0;
#pragma unroll
    for (u32 i = 0; i < kThreadBins; ++i) {
      bins[i] = u64{scratch.bins_high[first + i]} << 32 | scratch.bins_low[first + i];
      own += bins[i];
    }

    // Take the inclusive prefix sum of those, over the warp and then over all the workers.
    u64 inclusive = own;
    u64 total = 0;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
      const u64 before = __shfl_up_sync(kAllLanes, inclusive, distance);
      if (worker.lane >= distance) inclusive += before;
    }
    const u64* per_warp = exchange(worker, inclusive);
#pragma unroll
    for (u32 warp = 0; warp < kWorkerWarps; ++warp) {
      total += per_warp[warp];
      if (warp < worker.warp) inclusive += per_warp[warp];
    }

    // The one thread whose bins reach the goal searches them, from its lowest up.
    const u64 needed = max(min(goal(total), total), 1ull);
    if (needed > inclusive - own && needed <= inclusive) {
#pragma unroll
      for (u32 i = 0; i < kThreadBins; ++i) {
        if (needed > inclusive - bins[i] && needed <= inclusive) {
          scratch.found_bin = first + i;
          scratch.needed_in_bin = needed - (inclusive - bins[i]);
        }
        inclusive -= bins[i];
      }
    }
    worker.sync();  // The results are stored.
  }

  // This raises the threshold to keep top_k keys, or the fewest that hold top_p of the mass.
  template <class Logit>
  static __device__ void radix_select(Candidates<Logit>& candidates, const Sampling& sampling,
                                      bool is_top_p) {
    Worker& worker = candidates.worker;
    Scratch& scratch = worker.scratch<Scratch>();
    constexpr int kKeyBits = 8 * sizeof(Logit) + kTokenBits;
    constexpr int kFirstShift = (kKeyBits - 1) / kDigitBits * kDigitBits;
    const float max_logit = logit_of<Logit>(candidates.max_key);
    const float scale = __fdividef(kLog2E, sampling.temperature);
    u64 prefix = 0;  // These are the threshold's digits so far.
    u64 needed = sampling.top_k;
#pragma unroll 1
    for (int shift = kFirstShift; shift >= 0; shift -= kDigitBits) {
      // Clear the histogram.
#pragma unroll
      for (u32 i = thread(worker); i < kBins / 4; i += kThreads) {
        reinterpret_cast<uint4*>(scratch.bins_high)[i] = {};
        reinterpret_cast<uint4*>(scratch.bins_low)[i] = {};
      }
      worker.sync();  // The histogram is zero.

      // Add each key that starts with the prefix to the bin of its next digit. Every key weighs
      // at least 1, even a NaN's, so a bin is always found.
      candidates.for_each([&](SortKey key) {
        if (key >> shift >> kDigitBits != prefix) return;
        const float mass =
            is_top_p ? fminf(ptx::exp2((logit_of<Logit>(key) - max_logit) * scale), 1) * kMaxMass
                     : 1;
        const u32 bin = (key >> shift) % kBins;
        const u32 weight = max(__float2uint_rn(mass), 1u);
        const bool carries = atomicAdd(scratch.bins_low + bin, weight) > ~weight;
        if (carries) atomicAdd(scratch.bins_high + bin, 1);
      });
      worker.sync();  // The histogram is whole.

      // Choose the digit. Top-p's goal is a share of the first histogram's total.
      const bool sets_goal = is_top_p && shift == kFirstShift;
      find_bin(worker, [&](u64 total) {
        return sets_goal ? __double2ull_ru(double{sampling.top_p} * total) : needed;
      });
      prefix = prefix << kDigitBits | scratch.found_bin;
      needed = scratch.needed_in_bin;
    }
    candidates.threshold = prefix;
  }

  template <class Logit>
  static __device__ SortKey draw_filtered(Worker& worker, int id, u32 row, SortKey slice_max,
                                          SortKey max_key) {
    const Sampling& sampling = worker.launch.step.sampling[row];
    Candidates<Logit> candidates{worker, worker.operand<Logit>(id, row), max_key, 0, false};
    prune(candidates, sampling, slice_max);

    // Apply top-k and then top-p. The loop lets both share one copy of the code.
#pragma unroll 1
    for (int is_top_p = 0; is_top_p < 2; ++is_top_p) {
      if (is_top_p ? sampling.top_p < 1 : sampling.top_k > 0)
        radix_select(candidates, sampling, is_top_p);
    }

    // Draw among what is left.
    const GumbelNoise noise(sampling, worker.shared.rows[row].position);
    SortKey best = 0;
    candidates.for_each([&](SortKey key) { best = max(best, noise.perturb<Logit>(key)); });
    return max_over_workers(worker, best);
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    const Step& step = worker.launch.step;
    worker.await_inputs();
    if (!step.burst) return;  // The engine samples this step itself.
    for (u32 row = tile.part; row < worker.rows(); row += tile.parts) {
      // An idle row keeps the count of the iteration in which it stopped.
      if (worker.shared.rows[row].slot < 0) {
        if (thread(worker) == 0 && worker.current().iteration == 0) step.counts[row] = 0;
        continue;
      }
      const SortKey* partials =
          reinterpret_cast<const SortKey*>(worker.operand<float>(Op::partials, row));
      const SortKey slice_max = thread(worker) < kSlices ? ptx::load(partials + thread(worker)) : 0;
      SortKey best = max_over_workers(worker, slice_max);
      if (is_filtered(step.sampling[row])) {
        if (Op::adjusted != kAbsent && is_adjusted(worker.launch, row))
          best = draw_filtered<float>(worker, Op::adjusted, row, slice_max, best);
        else
          best = draw_filtered<Half>(worker, Op::logits, row, slice_max, best);
      }
      if (thread(worker) == 0) {
        step.sampled[row * step.burst + worker.current().iteration] = token_of(best);
        step.counts[row] = worker.current().iteration + 1;
      }
    }
  }
};

}  // namespace mpk
