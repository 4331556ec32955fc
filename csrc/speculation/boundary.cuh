// A round of speculation is several forward passes: the target's, and then the drafter's. Every
// request has kRoundRows rows in each of them, though some may be idle.
//
// A boundary is the task that ends a forward pass. Every SM has one, which starts once all of the
// pass has finished, and sets that SM's rows for the next. All SMs compute the same rows.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

constexpr u32 kRoundRows = kDrafts + 1;

// The dispatcher runs ahead of the workers, and reads the rows and the KV cache's tables. So it
// waits here for an item that the workers leave only once the rows are set. The loader goes on.
//
// Boundaries read their lane anew. Otherwise the addresses that they share would be computed ahead
// of the bodies between them, and spilled.
struct Boundary : Body {
  static __device__ void dispatch(Dispatcher& dispatcher) { dispatcher.end_items_and_wait(); }
  static __device__ void feed(Feeder& feeder) { feeder.start_task_with_items(); }

  template <class Consumer>
  static __device__ void load(Consumer& consumer) {
    consumer.for_each_item([](const Item&) {});
  }

  static __device__ void leave(Worker& worker) { load(worker); }

  // The result lies `distance` tokens after the request's first row of the launch.
  static __device__ Row row_ahead(const Launch& launch, u32 request, u32 distance, int token) {
    const Step& step = launch.step;
    const u32 past = step.lengths[request] - kRoundRows + distance;
    const int position = step.positions[request * kRoundRows] + distance;
    return {slot_of(step, request, past), token, position, past};
  }

  // A warp takes as many whole requests at a time as it has lanes for, with a row in each lane. It
  // calls `visit(row, is_spare)`. A spare lane repeats a row, and must store nothing.
  template <class Visit>
  static __device__ void for_each_row(const Worker& worker, Visit visit) {
    constexpr u32 kBlockRows = 32 / kRoundRows * kRoundRows;
    const auto visit_block = [&](u32 first) {
      const u32 lane = ptx::lane();
      const bool is_spare = kWideSteps && (lane >= kBlockRows || first + lane >= worker.rows());
      visit(is_spare ? first + lane % kRoundRows : first + lane, is_spare);
    };
    for_each_row_block(worker.rows(), visit_block, kBlockRows);
  }

  // A live row has these siblings.
  static __device__ void set_row(Shared& shared, u32 index, const Row& row, u32 earlier,
                                 u32 later) {
    shared.rows[index] = row;
    shared.siblings[index] =
        row.slot < 0 ? Siblings{} : Siblings(index / kRoundRows, earlier, later);
  }
};

}  // namespace mpk
