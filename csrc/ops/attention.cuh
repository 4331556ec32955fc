// This is paged attention for decoding, with the QK norm, RoPE and the KV write fused in. A tile is
// up to eight query heads that share one KV head.
//
// It follows flash-decoding (see attention/splits.cuh). Each split of each group of rows is an
// item, and the tile's parts share the items. An item's result does not depend on which takes it.
//
// An item's past streams through the ring. The warps take its slices round-robin, each with an
// online softmax of its own, and then combine those. New tokens come from the activations and not
// from the cache, so the loader needs nothing from this forward pass and can run ahead.
#pragma once

#include "attention/append.cuh"
#include "attention/decode.cuh"
#include "attention/fed.cuh"
#include "attention/kv_gather.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Attention : Body {
  using Cache = KvCache<Op>;

  // The dispatcher cuts the rows into items. A lane cuts a row, if that begins a group.

  static __device__ void dispatch(Dispatcher& dispatcher) {
    dispatcher.await_rows();
    for_each_row_block(dispatcher.rows(), [&](u32 first) { dispatch_block(dispatcher, first); });
    dispatcher.end_items();
  }

  static __device__ void dispatch_block(Dispatcher& dispatcher, u32 block_start) {
    const u32 row = block_start + dispatcher.lane;
    const u32 rows = kWideSteps ? min(dispatcher.rows(), block_start + 32) : dispatcher.rows();
    u32 first_row = min(row, rows - 1);
    u32 past = dispatcher.shared.rows[first_row].past;
    u32 group_end = past;
    if constexpr (kMaxQueries > 1) {
      const RowGroups<Op> groups(dispatcher, block_start);
      first_row = groups.first_row(first_row);
      past = dispatcher.shared.rows[first_row].past;
      group_end = visible_end<Op>(dispatcher, first_row + groups.size(first_row) - 1);
    }
    Splits<Op> splits(past);
    if (kMaxQueries > 1 && row != first_row) splits.count = 0;

    // Number the items, so that the rows with longer splits come first.
    u32 first_item = 0;
    u32 num_items = 0;
    for (u32 other = block_start; other < rows; ++other) {
      const u32 length = __shfl_sync(kAllLanes, splits.length, other);
      const u32 count = __shfl_sync(kAllLanes, splits.count, other);
      num_items += ptx::uniform(count);
      if (length > splits.length || (length == splits.length && other < row)) first_item += count;
    }

    // Share them out. They are ragged if their lengths differ by more than one slice.
    const u32 longest = __reduce_max_sync(kAllLanes, splits.length);
    const u32 shortest = __reduce_min_sync(kAllLanes, splits.length);
    const bool is_ragged = longest > shortest + Op::kSlicePositions;
    const u32 counter = block_of_row(block_start);
    dispatcher.share_pool(num_items, is_ragged, counter, [&](u32 index, int& kv_block) {
      const u32 owner = __ffs(__ballot_sync(kAllLanes, index - first_item < splits.count)) - 1;
      const auto owners = [&](u32 value) { return __shfl_sync(kAllLanes, value, owner); };
      const u32 split = index - owners(first_item);
      const u32 length = owners(splits.length);
      const u32 offset = split * length;
      const u32 end = owners(group_end);
      const u32 begin = Splits<Op>::begin(kMaxQueries > 1 ? owners(past) : end) + offset;
      // A window or a group can make the last split longer than the others.
      const bool runs_on = (Op::kWindow || kMaxQueries > 1) && split + 1 == owners(splits.count);
      const Item item{block_start + owner, split, begin, runs_on ? end : min(end, begin + length)};
      kv_block = Cache::load_block_id(dispatcher, item, item.begin);
      return item;
    });
  }

  // The loader streams what the cache holds of each item. The prefetcher only counts those stages.

  static __device__ Item cached_part(const Role& role, Item item) {
    if constexpr (kMaxQueries > 1) item.end = min(item.end, cached_length<Op>(role, item.row));
    return item;
  }

  static __device__ void load(Loader& loader) {
    loader.for_each_item(
        [&](const Item& item) { KvGather<Op>(loader, cached_part(loader, item)).fill_stages(); });
  }

  static __device__ void load(Prefetcher& prefetcher) {
    prefetcher.for_each_item([&](const Item& item) {
      const u32 end = cached_part(prefetcher, item).end;
      for (u32 first = item.begin; first < end; first += Cache::kStagePositions)
        prefetcher.skip_stage();
    });
  }

  // The workers run the rest, in a wide step with the feeder's help.

  static constexpr bool kIsFed = kWideSteps && kMaxQueries == 1 && Op::kHeadSize <= kLargestFedHead;

  static __device__ void feed(Feeder& feeder) {
    if constexpr (kIsFed)
      FedAttention<Op>::feed(feeder);
    else
      feeder.start_task_with_items();
  }

  static __device__ void run(Worker& worker) {
    if constexpr (kIsFed)
      FedAttention<Op>::run(worker);
    else if constexpr (kMaxQueries == 1)
      DecodeAttention<Op>::run(worker);
    else
      AppendAttention<Op>::run(worker);
  }
};

}  // namespace mpk
