// The two halves of a mixture of experts, in one copy of code. Its arguments are a projection's.
//
//   gated:  output[row][rank] = gate(norm(input[row]) * weight[expert]^T), for each choice
//   mixing: output[row] = residual + sigmoid(shared_gate) * shared
//                         + scale * the weighted sum of input[row][rank] * weight[expert]^T
//
// The dispatcher turns the router's logits into items: one pass, for a list of choices. Choices
// take the place of batch rows in the matrix instruction, so rows share one read of an expert.
//
// The gated half deals the chosen experts' strips evenly over the SMs. In the mixing half an SM
// keeps its outputs and visits every chosen expert, so the sum needs no dependency. It goes in
// ascending order of expert, so a row's bits do not depend on what other rows chose.
#pragma once

#include "ops/product.cuh"
#include "ops/routing.cuh"

namespace mpk {

template <class Op>
struct Experts {
  static constexpr u32 kListLength = 8 * kRowsEach;  // unless one expert alone has more choices
  static constexpr int kWarpRows = kRowLimit / kWorkerWarps;
  static constexpr u32 kStripsEach = Op::kInner / kStripRows;  // of an expert's gates

  using Totals = float[kWarpRows][2];  // outputs `lane` and `lane + 32` of a warp's rows

  static __device__ bool is_gated(const Role& role) { return role.has(Op::up_weight); }

  // The loader can issue only about 15 copies a microsecond, too few for short rows. So if a
  // strip's rows are one piece of memory, its halves are copied whole, and padded apart across the
  // banks.
  static __device__ bool is_packed(const Role& role) {
    const u32 k = role.arguments().size;
    return k <= kChunkColumns && role.stride(Op::weight, 2) == k;
  }

  // Where a worker finds column `nth` of a strip's sums. Neighbours come from different halves.
  static __device__ u32 offset_in_stage(const Role& role, u32 nth) {
    const u32 bytes = role.arguments().size * sizeof(Half);
    return is_packed(role) ? nth % 2 * (4 * bytes + kStripPadding) + nth / 2 * bytes
                           : nth * kStripPitch;
  }

  // The column of the sums that holds this lane's output.
  static __device__ u32 own_column(const Worker& worker) {
    const u32 lane = worker.lane;
    return is_packed(worker) ? lane / 8 * 8 + lane % 4 * 2 + lane % 8 / 4 : lane;
  }

  // The dispatcher

  static __device__ void deal_strips(Dispatcher& dispatcher, const Routing<Op>& routing) {
    const Tile tile = dispatcher.tile();
    const u32 strips = routing.experts() * kStripsEach, end = strips * (tile.part + 1) / tile.parts;
#pragma unroll 1
    for (u32 strip = strips * tile.part / tile.parts, count; strip < end; strip += count) {
      const Takers takers = routing.takers(routing.expert(strip / kStripsEach));
      const u32 first = strip % kStripsEach;
      count = min(min(kStripsEach - first, end - strip), kStrips / 2u);
      takers.list(dispatcher, 0);
      dispatcher.give({{takers.count()}, {1}, first * kStripRows, (first + count) * kStripRows});
    }
    if (tile.part == 0 && dispatcher.lane == 0)
      atomicAdd(dispatcher.launch.claims + 1, routing.experts());
  }

  static __device__ void list_all(Dispatcher& dispatcher, Routing<Op>& routing) {
    if constexpr (Op::kRenormalized) routing.renormalize();
    Item item{{0}, {0}, dispatcher.tile().begin, dispatcher.tile().end};
#pragma unroll 1
    for (u32 nth = 0; nth < routing.experts(); ++nth) {
      const Takers takers = routing.takers(routing.expert(nth));
      if (item.choices && item.choices + takers.count() > kListLength) {
        dispatcher.give(item);
        item.choices = item.firsts = 0;
      }
      takers.list(dispatcher, item.choices);
      item.firsts |= 1 << item.choices;
      item.choices += takers.count();
    }
    if (item.choices) dispatcher.give(item);
  }

  // Memory would idle until the router has run. So the strips that this SM would start with, by the
  // guessed logits, go into L2 meanwhile: a little after each poll, since a flood delays the
  // dependencies. A wrong guess wastes only bandwidth that nothing else could use.
  struct Guess {
    static constexpr u32 kBytesAPoll = 12 * 1024, kMostBytes = 192 * 1024;
    u32 expert = 0, next = 0, end = 0;  // gates' and ups' rows are counted in turn

    static __device__ u32 row_bytes(const Role& role) {
      return role.arguments().size * sizeof(Half);
    }

    static __device__ Guess from(const Dispatcher& dispatcher, const Routing<Op>& routing) {
      const Tile tile = dispatcher.tile();
      const u32 strip = routing.experts() * kStripsEach * tile.part / tile.parts;
      const u32 first = 2 * kStripRows * (strip % kStripsEach);
      return {routing.expert(strip / kStripsEach), first,
              first + kMostBytes / row_bytes(dispatcher)};
    }

    __device__ void prefetch_more(const Dispatcher& dispatcher) {
      const u32 nth = next + dispatcher.lane, bytes = row_bytes(dispatcher);
      const bool takes = nth < end && dispatcher.lane * bytes < kBytesAPoll;
      const int slot = nth % 2 ? Op::up_weight : Op::weight;
      if (takes)
        ptx::prefetch_to_l2(weight_row(dispatcher, slot, expert, nth / 2 % Op::kInner), bytes);
      next += __popc(__ballot_sync(kAllLanes, takes));
    }
  };

  // The guess and the choice share one copy of the routing's code. With 32 rows the dispatcher has
  // no registers to spare for a guess.
  static __device__ void dispatch(Dispatcher& dispatcher) {
    dispatcher.await_inputs();
    Guess guess;
#pragma unroll 1
    for (bool is_guess = kRowLimit <= kBlockRows && dispatcher.has(Op::guess);; is_guess = false) {
      Routing<Op> routing(dispatcher, is_guess ? Op::guess : Op::logits,
                          [&] { guess.prefetch_more(dispatcher); });
      if (!is_guess) {
        is_gated(dispatcher) ? deal_strips(dispatcher, routing) : list_all(dispatcher, routing);
        return dispatcher.give({kNone});
      }
      guess = Guess::from(dispatcher, routing);
    }
  }

  // The loader

  // An expert's rows lie in runs, so that any order of gates and ups is only a matter of strides.
  static __device__ const Half* weight_row(const Role& role, int slot, u32 expert, u32 row) {
    const u32 bits = Op::run_bits(role.body());
    return role.operand(slot, expert) + (row >> bits) * role.stride(slot, 1) +
           (row & ((1 << bits) - 1)) * role.stride(slot, 2);
  }

  template <class Loader>
  static __device__ void load(Loader& loader) {
    const u32 k = loader.arguments().size, halves = 1 + is_gated(loader);
    const u32 rows_each = is_packed(loader) ? kStripRows / 2 : 1;  // in a copy
    const u32 copies = is_packed(loader) ? 2 : kStripRows;
    loader.for_each_item([&](const Item& item) {
#pragma unroll 1
      for (u32 column = 0; column < k; column += kChunkColumns) {
        const u32 bytes = rows_each * min(kChunkColumns, k - column) * sizeof(Half);
        const u32 pitch = rows_each > 1 ? bytes + kStripPadding : kStripPitch;
#pragma unroll 1
        for (u32 firsts = item.firsts; firsts; firsts &= firsts - 1) {
          const u32 expert = loader.choices()[__ffs(firsts) - 1].expert;
#pragma unroll 1
          for (u32 half = 0; half < halves; ++half)
#pragma unroll 1
            for (u32 strip = item.begin; strip < item.end; strip += kStripRows) {
              const Half* row = weight_row(loader, half ? Op::up_weight : Op::weight, expert,
                                           strip + rows_each * loader.lane);
              loader.stream_rows(row + column, copies, bytes, pitch);
            }
        }
      }
    });
  }

  // The workers

  // For the block of choices from `first` on. The ring covers this trip to L2.
  static __device__ Fragments<Op> fetch_input(const Worker& worker, const Item& item, u32 chunk,
                                              u32 first) {
    Fragments<Op> input{worker};
    const u32 offset = chunk * kChunkColumns + input.column, steps = input.steps_in(chunk);
    const u32 rank_stride = is_gated(worker) ? 0 : input.k;
    if (input.is_normed)
      input.load(input.norm, reinterpret_cast<const uint4*>(worker.operand(Op::norm) + offset),
                 steps);
    worker.poll([&] {
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i)
        if (const u32 nth = first + worker.lane / 4 + 8 * i; nth < item.choices) {
          const Choice choice = worker.choices()[nth];
          const Half* row = worker.operand(Op::input, choice.row) + choice.rank * rank_stride;
          input.load(input.values[i], reinterpret_cast<const uint4*>(row + offset), steps);
        }
      return input.written().all();
    });
    return input;
  }

  // Every choice meets every listed expert, and keeps only its own's sum. A weight of zero would
  // not do, since another row's expert may hold NaN.
  static __device__ void multiply_chunk(Worker& worker, const Item& item, const Pass& pass,
                                        const Fragments<Op>& input, u32 chunk, bool is_last_use,
                                        Sums& sums) {
    Operands a;
    const float2 squares = input.prepare(a);
    const u32 holder = input.diagonal_lane(worker.lane / 4);
    sums.squares[0] += __shfl_sync(kAllLanes, squares.x, holder);
    sums.squares[1] += __shfl_sync(kAllLanes, squares.y, holder);
    const u32 offset = offset_in_stage(worker, worker.lane / 4) + input.column * sizeof(Half);
#pragma unroll 1
    for (u32 firsts = item.firsts; firsts;) {
      const u32 first = __ffs(firsts) - 1;
      firsts &= firsts - 1;
      const u32 count = (firsts ? __ffs(firsts) - 1 : kMaxRows) - first;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if (!pass.has(strip * kStripRows)) continue;
        float products[4] = {};
        multiply_stage<Op>(worker, offset, input.steps_in(chunk), a, is_last_use, products);
#pragma unroll
        for (int i = 0; i < 2 * kRowsEach; ++i)
          if (worker.lane / 4 + i / 2 * 8 - first < count) sums.products[strip][i] += products[i];
      }
    }
  }

  static __device__ void write_gated(Worker& worker, const Item& item, u32 first) {
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const u32 nth = worker.warp + kWorkerWarps * i, output = item.begin + worker.lane;
      if (first + nth >= item.choices || output >= item.end) continue;
      const Choice choice = worker.choices()[first + nth];
      const float scale = norm_scale(Fragments<Op>{worker}, nth);
      const float value = gate<Op>(worker, total(worker, nth, own_column(worker)) * scale) *
                          (total(worker, nth, own_column(worker) + 32) * scale);
      ptx::store(worker.operand(Op::output, choice.row) + choice.rank * Op::kInner + output,
                 ptx::narrow(value));
    }
  }

  static __device__ void mix(Worker& worker, const Item& item, u32 first, Totals& totals) {
    const bool is_listed = worker.lane < min(item.choices - first, kBlockRows);
    const Choice choice = worker.choices()[is_listed ? first + worker.lane : 0];
    const u32 column = own_column(worker);
    const float scaled = choice.weight * Op::scale(worker.body());
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      const bool is_mine = is_listed && choice.row == worker.warp + kWorkerWarps * i;
#pragma unroll 1
      for (u32 left = __ballot_sync(kAllLanes, is_mine); left; left &= left - 1) {
        const u32 nth = __ffs(left) - 1;
        const float weight = __shfl_sync(kAllLanes, scaled, nth);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          totals[i][half] = fmaf(weight, total(worker, nth, column + 32 * half), totals[i][half]);
      }
    }
  }

  static __device__ void run_item(Worker& worker, const Item& item, Totals& totals) {
    const Pass pass{item.begin, item.end, is_gated(worker)};
    const u32 listed = kRowLimit > kBlockRows && item.choices > kBlockRows ? kMaxRows : kBlockRows;
    Sums sums, other_block;
#pragma unroll 1
    for (u32 chunk = 0; chunk * kChunkColumns < worker.arguments().size; ++chunk) {
      const auto first_stage = worker.ring;
#pragma unroll 1
      for (u32 first = 0; first < listed; first += kBlockRows) {
        worker.ring = first_stage;
        const Fragments<Op> input = fetch_input(worker, item, chunk, first);
        multiply_chunk(worker, item, pass, input, chunk, first + kBlockRows == listed, sums);
        if (listed > kBlockRows) swap(sums, other_block);
      }
    }
#pragma unroll 1
    for (u32 first = 0; first < listed; first += kBlockRows) {
      if (first) sums = other_block;
      worker.sync();  // the previous sums have been read
      share_sums(worker, first, item.choices, sums);
      worker.sync();
      pass.is_gated ? write_gated(worker, item, first) : mix(worker, item, first, totals);
    }
  }

  // Visits this thread's outputs of the mixing half.
  template <class Visit>
  static __device__ void for_each_total(const Worker& worker, Totals& totals, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kWarpRows; ++i) {
      const u32 row = worker.warp + i / 2 * kWorkerWarps;
      const u32 output = worker.tile().begin + worker.lane + i % 2 * 32;
      if (row < worker.rows() && output < worker.tile().end)
        visit(row, output, totals[i / 2][i % 2]);
    }
  }

  static __device__ void start_totals(const Worker& worker, Totals& totals) {
    worker.poll([&] {
      Written written;
      for_each_total(worker, totals, [&](u32 row, u32 output, float& sum) {
        const auto fetch = [&](int slot, u32 column) {
          const Half value = worker.has(slot) ? ptx::load(worker.operand(slot, row) + column) : 0;
          written.see(value);
          return ptx::widen(value);
        };
        const float gate = fetch(Op::shared_gate, 0);
        const float share = worker.has(Op::shared_gate) ? __fdividef(1, 1 + __expf(-gate)) : 1;
        sum = fmaf(share, fetch(Op::shared, output), fetch(Op::residual, output));
      });
      return written.all();
    });
  }

  static __device__ void run(Worker& worker) {
    Totals totals = {};
    worker.await_inputs();
    if (!is_gated(worker)) start_totals(worker, totals);
    worker.await_item();
    worker.for_each_item([&](const Item& item) { run_item(worker, item, totals); });
    if (!is_gated(worker))
      for_each_total(worker, totals, [&](u32 row, u32 output, float sum) {
        worker.write(worker.operand(Op::output, row) + output, ptx::narrow(sum),
                     Op::pushes(worker.body()));
      });
  }
};

}  // namespace mpk
