// This is how a body with recurrent state finds it. vllm_mpk/ops/state.py says what its slots mean.
//
// The dispatcher makes an item of each request, with the blocks of its slots. It also prefetches
// that state into L2, so the workers can load it while they wait for their inputs. State does not
// pass through the ring, which stays free for the next projection's weights.
//
// The previous iteration's stores are visible, since the dispatcher has awaited the rows. Nothing
// else writes the state in this one (see compiler/verify/forwards.py).
#pragma once

#include "runtime/body.cuh"

namespace mpk {

constexpr int kNullBlock = 0;

// These are a request's rows in this step. An idle row is a request of its own.
struct StateRequest {
  u32 first_row;
  u32 rows;
  u32 start;        // The step starts from this slot.
  u32 share;        // The item is this one of those that the body makes of the request.
  int first_block;  // This holds the convolution's inputs.
  int start_block;

  // Without state, the rows load the null block, whatever it holds. They store no state, and their
  // outputs are 0.
  __device__ bool has_state() const { return first_block > kNullBlock; }

  // Rows past the request's last repeat that one, so that unrolled loops need no branches.
  __device__ u32 row(u32 nth) const { return first_row + min(nth, rows - 1); }
};

// `Code` is the body, which has `prefetch(Dispatcher&, request)` and `advance(Worker&, request)`.
template <class Code, class Op, u32 kShares = 1>
struct StateBody {
  static __device__ void dispatch(Dispatcher& dispatcher) {
    dispatcher.await_rows();
    const u32 lane = dispatcher.lane;
    const bool is_first = lane < dispatcher.rows() &&
                          (kMaxQueries == 1 || dispatcher.shared.siblings[lane].earlier == 0);
    const u32 firsts = __ballot_sync(kAllLanes, is_first);
    const u32 nth = __popc(firsts & ((1u << lane) - 1));
    const u32 first_item = dispatcher.item_queue.count;
    dispatcher.share_pool(__popc(firsts) * kShares, false, 0, [&](u32 index, int& block) {
      const u32 row = __ffs(__ballot_sync(kAllLanes, is_first && nth == index / kShares)) - 1;
      const StateRequest request = find(dispatcher, row, index % kShares, block);

      // L2 could not keep the state of a large batch, so it is fetched only a little ahead.
      if (dispatcher.item_queue.count - first_item < kItemsAhead)
        dispatcher.await_start_of_previous_task();
      else
        dispatcher.await_end_of_item(kItemsAhead);
      if (request.has_state()) Code::prefetch(dispatcher, request);
      __syncwarp();
      return Item{row, request.start, request.share, request.rows};
    });
    dispatcher.end_items();
  }

  template <class Producer>
  static __device__ void load(Producer& producer) {
    producer.for_each_item([](const Item&) {});
  }

  static __device__ void run(Worker& worker) {
    worker.await_inputs();
    worker.for_each_item([&](const Item& item) {
      const u32 rows = kMaxQueries == 1 ? 1 : item.end;
      const u32 start = kMaxQueries == 1 ? 0 : item.split;
      const int first_block = block_of(worker, 0);
      Code::advance(worker,
                    {item.row, rows, start, item.begin, first_block, block_of(worker, start)});
      __syncwarp();
    });
  }

  // The result is for the item that the worker is in.
  static __device__ int block_of(const Worker& worker, u32 slot) {
    return worker.current_item().kv_blocks[slot];
  }

 private:
  static constexpr u32 kItemsAhead = 2;

  // Lane i gets the block of slot i. All are null unless the request has its state.
  static __device__ StateRequest find(Dispatcher& dispatcher, u32 row, u32 share, int& block) {
    const u32 request = dispatcher.request_of(row);
    const bool is_live = dispatcher.shared.rows[row].slot >= 0;
    const int* slots = dispatcher.operand<int>(Op::indices, request);
    const i64 slot = min(dispatcher.lane, kMaxQueries - 1);
    block = is_live ? ptx::load(slots + slot * dispatcher.stride(Op::indices, 1)) : kNullBlock;

    // Only the launch's first round takes the engine's count of accepted rows.
    u32 rows = 1;
    int start = 0;
    if constexpr (kMaxQueries > 1) {
      rows += dispatcher.shared.siblings[row].later;
      if (is_live && kDrafts > 0 && dispatcher.current().iteration > 0)
        start = dispatcher.shared.rounds.requests[request].accepted;
      else if (is_live)
        start = ptx::load(dispatcher.operand<int>(Op::accepted, request)) - 1;
      start = min(max(start, 0), static_cast<int>(kMaxQueries) - 1);
    }

    const auto slot_block = [&](int slot) {
      return static_cast<int>(ptx::uniform(__shfl_sync(kAllLanes, block, slot)));
    };
    if (min(slot_block(0), slot_block(start)) <= kNullBlock) block = kNullBlock;
    return {row, rows, static_cast<u32>(start), share, slot_block(0), slot_block(start)};
  }
};

}  // namespace mpk
