// This is paged attention for decoding, with the QK norm, RoPE and the KV write fused in. A tile is
// up to eight query heads that share one KV head.
//
// It follows flash-decoding (see attention/splits.cuh). Each split of each row is an item, and the
// tile's parts share the items. An item's result does not depend on which of them takes it.
//
// An item's past streams through the ring. The warps take its slices round-robin, each with an
// online softmax of its own, and then combine those. The new token comes from the activations and
// not from the cache, so the loader needs nothing from this iteration and can run ahead.
#pragma once

#include "attention/kv_gather.cuh"
#include "attention/softmax.cuh"
#include "attention/splits.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Attention {
  static constexpr int kHeadSize = Op::kHeadSize;
  using Cache = KvCache<Op>;
  using Softmax = OnlineSoftmax<Op>;
  using Scales = typename Cache::Scales;
  static constexpr int kPositions = Op::kSlicePositions;
  static constexpr int kPerLane = Head<Op>::kPerLane;

  // The dispatcher cuts the rows into items. Lane i cuts row i.

  static __device__ void dispatch(Dispatcher& dispatcher) {
    dispatcher.await_rows();
    const u32 row = dispatcher.lane;
    const u32 rows = dispatcher.rows();
    const u32 past = dispatcher.shared.rows[min(row, rows - 1)].past;
    const Splits<Op> splits(past);

    // Number the items, so that the rows with longer splits come first.
    u32 first_item = 0;
    u32 num_items = 0;
    for (u32 other = 0; other < rows; ++other) {
      const u32 length = __shfl_sync(kAllLanes, splits.length, other);
      const u32 count = __shfl_sync(kAllLanes, splits.count, other);
      num_items += count;
      if (length > splits.length || (length == splits.length && other < row)) first_item += count;
    }

    // Share them out. They are ragged if their lengths differ by more than one slice.
    const u32 longest = __reduce_max_sync(kAllLanes, splits.length);
    const u32 shortest = __reduce_min_sync(kAllLanes, splits.length);
    const bool is_ragged = longest > shortest + kPositions;
    dispatcher.share_pool(num_items, is_ragged, [&](u32 index, int& kv_block) {
      const u32 owner = __ffs(__ballot_sync(kAllLanes, index - first_item < splits.count)) - 1;
      const u32 split = index - __shfl_sync(kAllLanes, first_item, owner);
      const u32 length = __shfl_sync(kAllLanes, splits.length, owner);
      const u32 offset = split * length;
      const u32 end = __shfl_sync(kAllLanes, past, owner);
      const u32 begin = window_start<Op>(end) + offset;
      const Item item{owner, split, begin, min(end, begin + length)};
      kv_block = Cache::load_block_id(dispatcher, item, item.begin);
      return item;
    });
  }

  // The loader streams each item's KV. The prefetcher only counts those stages.

  static __device__ void load(Loader& loader) {
    loader.for_each_item([&](const Item& item) { KvGather<Op>(loader, item).fill_stages(); });
  }

  static __device__ void load(Prefetcher& prefetcher) {
    prefetcher.for_each_item([&](const Item& item) {
      for (u32 first = item.begin; first < item.end; first += Cache::kStagePositions)
        prefetcher.skip_stage();
    });
  }

  // The workers run the rest. Warp w prepares and finishes the tile's head w, and in between every
  // warp attends for all heads.

  struct Scratch {
    // Each warp leaves this for each head:  | output: kHeadSize | max | sum | padding |
    static constexpr int kMax = kHeadSize;
    static constexpr int kSum = kHeadSize + 1;
    float softmaxes[kWorkerWarps][Op::kTaskHeads][kHeadSize + 4];
    Half queries[MMA_N][kHeadSize + 8];
  };

  // The new token belongs to a row's first split. In the others it has no weight.
  struct NewToken {
    float score = ptx::minus_infinity();
    Head<Op> value{};
  };

  // This leaves the row's query for this warp's head in the scratch space.
  static __device__ NewToken begin_row(Worker& worker, const Item& item, u32 head, Scales scales) {
    const u32 first_head = worker.tile().begin;
    const u32 kv_head = Cache::kv_head(worker);
    Head<Op> query;
    Head<Op> key;
    Head<Op> value;
    Head<Op> query_norm{};
    Head<Op> key_norm{};
    Head<Op> cos_sin{};
    if constexpr (Op::query_norm != kAbsent) {
      query_norm = Head<Op>::load(worker.operand(Op::query_norm));
      key_norm = Head<Op>::load(worker.operand(Op::key_norm));
    }

    // Wait for the new token's query, key, value and angles.
    worker.poll([&] {
      query = Head<Op>::load(worker.operand(Op::query, item.row) + head * kHeadSize);
      key = Head<Op>::load(worker.operand(Op::key, item.row) + kv_head * kHeadSize);
      value = Head<Op>::load(worker.operand(Op::value, item.row) + kv_head * kHeadSize);
      if constexpr (Op::rotary != kAbsent) {
        const float* angles = worker.operand<float>(Op::rotary, item.row);
        cos_sin = Head<Op>::template load<Op::kRotaryWidth>(angles);
      }
      Written written;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) {
        written.see(query.at[j]);
        written.see(key.at[j]);
        written.see(value.at[j]);
        written.see(cos_sin.at[j]);
      }
      return written.all();
    });

    query = query.with_norm_and_rope(query_norm, cos_sin);
    key = key.with_norm_and_rope(key_norm, cos_sin);
    query.store(worker.scratch<Scratch>().queries[worker.warp],
                [](float x) { return Softmax::narrow_pair(x, 0); });
    if (item.split) return {};
    key = Cache::as_stored(key, scales.key);
    value = Cache::as_stored(value, scales.value);

    // One warp of the KV head's first tile writes the cache, unless the row is idle.
    const i64 slot = worker.shared.rows[item.row].slot;
    if (worker.warp == kWorkerWarps - 1 && first_head % Op::kGroupSize == 0 && slot >= 0)
      Cache::append(worker, item.row, slot, key, value);
    return {Softmax::to_score(query.dot(key), scales.key), value};
  }

  // This leaves the warp's softmax over its own slices in the scratch space.
  static __device__ void attend_past(Worker& worker, const Item& item, float key_scale) {
    // Load the queries of all heads as B operands.
    Scratch& scratch = worker.scratch<Scratch>();
    const u32 lane = worker.lane;
    typename Softmax::Queries queries;
    Softmax::load_queries(queries, scratch.queries, lane);

    // Main loop: every warp awaits and releases each stage, and one of them reads each slice.
    Softmax softmax;
    const u32 slice = worker.warp % Cache::kSlices;
    u32 own = item.begin + worker.warp * kPositions;  // This warp's next slice starts here.
#pragma unroll 1
    for (u32 first = item.begin; first < item.end; first += Cache::kStagePositions) {
      const char* stage = worker.await_stage();
      u32 read_bits = 0;
      if (own == first + slice * kPositions && own < item.end) {
        const char* from = stage + slice * 2 * Cache::kHeadBytes;
        softmax.update(from, item.end - own, lane, queries, key_scale);
#pragma unroll
        for (const auto& acc : softmax.output) read_bits |= __float_as_uint(acc[0]);
        own += kWorkerWarps * kPositions;
      }
      worker.release_stage_after(read_bits);
      worker.ring.advance();
    }

    // Store the lane's two heads (see attention/softmax.cuh), if the tile can have that many.
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool exists = Op::kTaskHeads == 8 || lane % 4 * 2 < Op::kTaskHeads;
      float* to = scratch.softmaxes[worker.warp][exists ? lane % 4 * 2 + h : 0];
#pragma unroll
      for (int i = 0; i < kHeadSize / 8; ++i) {
        if (exists) to[Softmax::d_of(i, lane)] = softmax.output[i / 2][i % 2 * 2 + h];
      }
      if (exists) to[Scratch::kMax] = softmax.running_max[h];
      const float sum = ptx::warp_sum</*kStride=*/4>(softmax.running_sum[h]);
      if (exists) to[Scratch::kSum] = sum;
    }
  }

  // This epilogue combines the new token with every warp's softmax for this warp's head. `result`
  // starts as the new token's value.
  static __device__ void finish_head(Worker& worker, const Item& item, u32 head, float new_score,
                                     Head<Op> result, float value_scale) {
    // Find the max over all of them.
    const auto& softmaxes = worker.scratch<Scratch>().softmaxes;
    float max_score = new_score;
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp)
      max_score = fmaxf(max_score, softmaxes[warp][worker.warp][Scratch::kMax]);

    // Rescale each to that max, sum them in a fixed order, and normalise.
    float sum = ptx::exp2(new_score - max_score);
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) result.at[j] = __fmul_rn(result.at[j], sum);
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp) {
      const float* softmax = softmaxes[warp][worker.warp];
      const float rescale = ptx::exp2(softmax[Scratch::kMax] - max_score);
      sum = fmaf(rescale, softmax[Scratch::kSum], sum);
#pragma unroll
      for (int j = 0; j < kPerLane; ++j)
        result.at[j] = fmaf(rescale, softmax[worker.lane + 32 * j], result.at[j]);
    }
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) result.at[j] = __fdividef(result.at[j], sum) * value_scale;

    // Store the output, or a partial result with its log-sum-exp for Merge.
    if constexpr (Op::kMaxSplits == 1) {
      Half* output = worker.operand(Op::output, item.row) + head * kHeadSize + worker.lane;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) worker.write(output + 32 * j, ptx::narrow(result.at[j]));
    } else {
      float* partial = worker.operand<float>(Op::output, item.row) +
                       (head * Op::kMaxSplits + item.split) * kPartialWidth<Op>;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) worker.write(partial + worker.lane + 32 * j, result.at[j]);
      if (worker.lane == 0) worker.write(partial + kHeadSize, max_score + __log2f(sum));
    }
  }

  static __device__ void run(Worker& worker) {
    // Spare warps repeat the tile's last head, and write no output.
    const Tile tile = worker.tile();
    const u32 head = min(tile.begin + worker.warp, tile.end - 1);
    // An SM gets a row's splits in ascending order, so split 0 always begins its row.
    u32 row = kNone;
    const Scales scales = Cache::load_scales(worker);
    worker.await_inputs();
    worker.for_each_item([&](const Item& item) {
      const NewToken token = item.row == row ? NewToken{} : begin_row(worker, item, head, scales);
      row = item.row;
      worker.sync();  // The queries are stored, and the previous item's softmaxes have been read.
      attend_past(worker, item, scales.key);
      worker.sync();  // The softmaxes are stored, and the queries have been read.
      if (tile.begin + worker.warp < tile.end)
        finish_head(worker, item, head, token.score, token.value, scales.value);
      __syncwarp();
    });
  }
};

}  // namespace mpk
