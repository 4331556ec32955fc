// Draws a row's token. Rows are dealt in turn to the tile's parts.
//
// Each filter keeps the ranks above some cut, so nothing is sorted: a radix select finds the cut
// exactly, and the best perturbed rank above it is the sample. Counts and probability masses are
// integers, so the order of the atomics cannot change a result.
#pragma once

#include "ops/logits.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Sample : Body {
  static constexpr u32 kThreads = kWorkerWarps * 32, kSlices = ceil_div(Op::kVocabulary, Op::kSpan);
  static constexpr u32 kDigitBits = 12, kBins = 1 << kDigitBits, kOwnBins = kBins / kThreads;
  static constexpr u32 kShortlist = 384;
  static constexpr float kTopMass = 0x1p31f, kNegligibleLogRatio = -22;  // below one unit of mass
  static_assert(kSlices <= kThreads && Op::kVocabulary <= kTokenMask + 1);

  struct Scratch {
    alignas(16) u32 low[kBins], high[kBins];  // 64-bit sums: only 32-bit atomics are native
    u64 shortlist[kShortlist], tops[kSlices], by_warp[kWorkerWarps], found, still_needed;
    u32 shortlisted, open_count;
    u16 open_slices[kSlices];
  };

  // The ranks still in the running: those from `cut` up.
  struct Candidates {
    Worker& worker;
    const Half* logits;
    u64 top, cut;
    bool shortlisted;

    template <class Visit>
    __device__ void for_each(Visit visit) const {
      const Scratch& scratch = worker.scratch<Scratch>();
      const auto if_kept = [&](u64 rank) {
        if (rank >= cut) visit(rank);
      };
      if (shortlisted)
        for (u32 i = thread(worker); i < scratch.shortlisted; i += kThreads)
          if_kept(scratch.shortlist[i]);
      else
        for (u32 i = worker.warp; i < scratch.open_count; i += kWorkerWarps)
          for_each_rank<Op>(logits, scratch.open_slices[i], worker.lane, if_kept);
      __syncwarp();
    }
  };

  static __device__ u32 thread(const Worker& worker) { return 32 * worker.warp + worker.lane; }

  // Publishes a value for each warp. The first barrier ends all reads of the scratch space.
  static __device__ const u64* exchange(Worker& worker, u64 of_last_lane) {
    worker.sync();
    if (worker.lane == 31) worker.scratch<Scratch>().by_warp[worker.warp] = of_last_lane;
    worker.sync();
    return worker.scratch<Scratch>().by_warp;
  }

  static __device__ u64 block_best(Worker& worker, u64 rank) {
    return warp_best(exchange(worker, warp_best(rank))[worker.lane % kWorkerWarps]);
  }

  // Narrows the field by what the slices' tops show, and copies it to shared memory if it fits.
  static __device__ void narrow(Candidates& field, const Sampling& sampling, u64 slice_top) {
    Worker& worker = field.worker;
    Scratch& scratch = worker.scratch<Scratch>();
    const float log_ratio = fmaxf(logf(sampling.min_p),
                                  sampling.top_p < 1 ? kNegligibleLogRatio : ptx::minus_infinity());
    field.cut = min(field.top, rank_floor(logit_of(field.top) + sampling.temperature * log_ratio));
    if (thread(worker) < kSlices) scratch.tops[thread(worker)] = slice_top;
    if (thread(worker) == 0) scratch.shortlisted = scratch.open_count = 0;
    worker.sync();

    // The k best slices hold k ranks, so the top k are no lower than the k-th slice's top.
    if (sampling.top_k && sampling.top_k <= kSlices) {
      u32 better = 0;
#pragma unroll 4
      for (u32 slice = 0; slice < kSlices; ++slice) better += scratch.tops[slice] > slice_top;
      field.cut = max(field.cut, block_best(worker, better + 1 == sampling.top_k ? slice_top : 0));
    }
    if (thread(worker) < kSlices && slice_top >= field.cut)
      scratch.open_slices[atomicAdd(&scratch.open_count, 1)] = thread(worker);
    worker.sync();

    if (scratch.open_count == kSlices) return;
    field.for_each([&](u64 rank) {
      if (const u32 place = atomicAdd(&scratch.shortlisted, 1); place < kShortlist)
        scratch.shortlist[place] = rank;
    });
    worker.sync();
    field.shortlisted = scratch.shortlisted <= kShortlist;
  }

  // Finds the bin in which the weights, summed from the top, reach `goal(total)`.
  template <class Goal>
  static __device__ void find_bin(Worker& worker, Goal goal) {
    Scratch& scratch = worker.scratch<Scratch>();
    const u32 first = kBins - (thread(worker) + 1) * kOwnBins;
    u64 weights[kOwnBins], own = 0;
#pragma unroll
    for (u32 i = 0; i < kOwnBins; ++i)
      own += weights[i] = u64{scratch.high[first + i]} << 32 | scratch.low[first + i];
    u64 through = own, total = 0;
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2)
      if (const u64 before = __shfl_up_sync(kAllLanes, through, step); worker.lane >= step)
        through += before;
    const u64* by_warp = exchange(worker, through);
#pragma unroll
    for (u32 warp = 0; warp < kWorkerWarps; ++warp) {
      total += by_warp[warp];
      if (warp < worker.warp) through += by_warp[warp];
    }

    const u64 needed = max(min(goal(total), total), 1ull);
    if (needed > through - own && needed <= through)
#pragma unroll
      for (u32 i = 0; i < kOwnBins; through -= weights[i++])
        if (needed > through - weights[i] && needed <= through)
          scratch.found = first + i, scratch.still_needed = needed - (through - weights[i]);
    worker.sync();
  }

  // Raises the cut to keep the fewest ranks that number top_k, or that hold top_p of the mass.
  static __device__ void select(Candidates& field, const Sampling& sampling, bool by_mass) {
    Worker& worker = field.worker;
    Scratch& scratch = worker.scratch<Scratch>();
    const float peak = logit_of(field.top),
                scale = __fdividef(1.4426950408889634f, sampling.temperature);
    u64 prefix = 0, needed = sampling.top_k;
#pragma unroll 1
    for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
#pragma unroll
      for (u32 i = thread(worker); i < kBins / 4; i += kThreads)
        reinterpret_cast<uint4*>(scratch.low)[i] = reinterpret_cast<uint4*>(scratch.high)[i] = {};
      worker.sync();
      field.for_each([&](u64 rank) {
        if (rank >> shift >> kDigitBits != prefix) return;
        // Every candidate weighs something, NaN too, so a bin is always found.
        const float mass =
            by_mass ? fminf(ptx::exp2((logit_of(rank) - peak) * scale), 1) * kTopMass : 1;
        const u32 bin = (rank >> shift) % kBins, weight = max(__float2uint_rn(mass), 1u);
        if (atomicAdd(scratch.low + bin, weight) > ~weight) atomicAdd(scratch.high + bin, 1);
      });
      worker.sync();
      const bool sets_goal = by_mass && shift == 2 * kDigitBits;
      find_bin(worker, [&](u64 total) {
        return sets_goal ? __double2ull_ru(double{sampling.top_p} * total) : needed;
      });
      prefix = prefix << kDigitBits | scratch.found;
      needed = scratch.still_needed;
    }
    field.cut = prefix;
  }

  static __device__ u64 draw_filtered(Worker& worker, u32 row, u64 slice_top, u64 top) {
    const Sampling& sampling = worker.launch.step.sampling[row];
    Candidates field{worker, worker.operand(Op::logits, row), top, 0, false};
    narrow(field, sampling, slice_top);
#pragma unroll 1
    for (int by_mass = 0; by_mass < 2; ++by_mass)
      if (by_mass ? sampling.top_p < 1 : sampling.top_k > 0) select(field, sampling, by_mass);
    const Noise noise(sampling, worker.shared.rows[row].position);
    u64 best = 0;
    field.for_each([&](u64 rank) { best = max(best, noise.perturb(rank)); });
    return block_best(worker, best);
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    const Step& step = worker.launch.step;
    worker.await_inputs();
    if (!step.burst) return;
    for (u32 row = tile.part; row < worker.rows(); row += tile.parts) {
      if (worker.shared.rows[row].slot < 0) {
        if (thread(worker) == 0 && worker.current().iteration == 0) step.counts[row] = 0;
        continue;
      }
      const u64* partials = reinterpret_cast<const u64*>(worker.operand<float>(Op::partials, row));
      const u64 slice_best = thread(worker) < kSlices ? ptx::load(partials + thread(worker)) : 0;
      u64 best = block_best(worker, slice_best);
      if (is_filtered(step.sampling[row])) best = draw_filtered(worker, row, slice_best, best);
      if (thread(worker) == 0) {
        step.sampled[row * step.burst + worker.current().iteration] = token_of(best);
        step.counts[row] = worker.current().iteration + 1;
      }
    }
  }
};

}  // namespace mpk
