// Paged attention for up to eight query heads of one KV head, with their norms, RoPE and the KV
// write. The work is a list of items, one for each split of each row, which the tile's parts
// share. An item's result does not depend on which of them takes it.
//
// The past streams through the ring, up to 32 positions a stage and one warp a stage. The new token
// never passes through the cache, so the loader needs nothing from this iteration and runs ahead.
// Scores are fp32, scaled for base-2 exponentials.
#pragma once

#include "ops/head.cuh"
#include "ops/splits.cuh"
#include "runtime/dispatcher.cuh"
#include "runtime/prefetcher.cuh"

namespace mpk {

template <class Op>
struct Attention {
  static constexpr int kHeadSize = Op::kHeadSize, kPositions = Op::kStagePositions;
  static constexpr int kPerLane = kHeadSize / 32;
  static constexpr int kPitch = 2 * kHeadSize + 8;  // a position's key, its value, and padding
  static constexpr int kTiles = kPositions / 16;    // of the matrix instruction, in a stage
  static constexpr float kLog2E = 1.4426950408889634f;
  static_assert(kPositions <= 32 && kPositions * kPitch * sizeof(Half) <= kStageBytes);
  using Vector = Head<Op>;

  // One warp's online softmax. A lane holds heads 2 (lane % 4) and the next.
  struct Softmax {
    float peak[2] = {ptx::minus_infinity(), ptx::minus_infinity()};
    float sum[2] = {}, output[kHeadSize / 16][4] = {};
  };

  struct Scratch {
    static constexpr int kPeak = kHeadSize, kSum = kHeadSize + 1;
    float softmax[kWorkerWarps][Op::kTaskHeads][kHeadSize + 4];
    Half queries[8][kHeadSize + 8];
  };

  static __device__ const int* blocks_of(const Role& role, u32 row) {
    const Step& step = role.launch.step;
    if constexpr (Op::block_table != kAbsent)
      return role.operand<int>(Op::block_table, row);
    else
      return step.block_table + row * step.block_table_stride;
  }

  // Lane i gets the id of the i-th block from `position` on, or of the item's last.
  static __device__ int fetch_block(const Role& role, const Item& item, u32 position) {
    const Step& step = role.launch.step;
    const u32 last = (max(item.end, 1) - 1) / step.block_size;
    return ptx::load(blocks_of(role, item.row) + min(position / step.block_size + role.lane, last));
  }

  // A lane cuts a row. Rows with longer splits come first.
  static __device__ void dispatch(Dispatcher& dispatcher) {
    dispatcher.await_rows();
    const u32 row = dispatcher.lane, rows = dispatcher.rows();
    const u32 past = dispatcher.shared.rows[min(row, rows - 1)].past;
    const Splits<Op> splits(past);
    u32 first = 0, count = 0;
    for (u32 other = 0; other < rows; ++other) {
      const u32 span = __shfl_sync(kAllLanes, splits.span, other),
                items = __shfl_sync(kAllLanes, splits.count, other);
      count += items;
      if (span > splits.span || (span == splits.span && other < row)) first += items;
    }
    const u32 longest = __reduce_max_sync(kAllLanes, splits.span),
              shortest = __reduce_min_sync(kAllLanes, splits.span);
    const bool is_ragged = longest > shortest + kPositions;
    dispatcher.dispatch(count, is_ragged, [&](u32 nth, int& block) {
      const u32 owner = __ffs(__ballot_sync(kAllLanes, nth - first < splits.count)) - 1;
      const u32 split = nth - __shfl_sync(kAllLanes, first, owner),
                span = __shfl_sync(kAllLanes, splits.span, owner);
      const u32 offset = split * span, end = __shfl_sync(kAllLanes, past, owner);
      const u32 begin = window_start<Op>(end) + offset;
      const Item item{owner, split, begin, min(end, begin + span)};
      block = fetch_block(dispatcher, item, item.begin);
      return item;
    });
  }

  // The key and value caches have the same strides.
  static __device__ i64 cache_offset(const Role& role, i64 block, u32 offset) {
    return block * role.stride(Op::key_cache, 0) +
           role.tile().begin / Op::kGroupSize * role.stride(Op::key_cache, 1) +
           offset * role.stride(Op::key_cache, 2);
  }

  static __device__ void load_item(Loader& loader, const Item& item) {
    // A position is copied in pieces of eight columns, by half a warp or a whole one.
    constexpr int kPieces = 2 * kHeadSize / 8, kLanesEach = kPieces > 16 ? 32 : 16;
    constexpr int kPiecesEach = ceil_div(kPieces, kLanesEach);
    const u32 lane = loader.lane, block_size = loader.launch.step.block_size;
    u32 columns[kPiecesEach];
    const Half* caches[kPiecesEach];
#pragma unroll
    for (int j = 0; j < kPiecesEach; ++j) {
      const u32 column = columns[j] = (lane % kLanesEach + kLanesEach * j) * 8;
      caches[j] =
          loader.operand(column < kHeadSize ? Op::key_cache : Op::value_cache) + column % kHeadSize;
    }

    u32 window = item.begin / block_size;  // the lanes hold the row's block ids from here on
    int block = loader.shared.items[loader.items.index()].blocks[lane];
    for (u32 first = item.begin; first < item.end; first += kPositions) {
      // Slots past the end may hold anything, NaN included, so the last position stands in.
      const u32 position = min(first + lane, item.end - 1), page = position / block_size;
      if (__any_sync(kAllLanes, page >= window + 32))
        window = first / block_size, block = fetch_block(loader, item, first);
      const i64 offset =
          cache_offset(loader, __shfl_sync(kAllLanes, block, page - window), position % block_size);
      loader.gather([&](char* stage) {
#pragma unroll 16
        for (int i = 0; i < kPositions * kLanesEach / 32; ++i) {
          const int held = i * (32 / kLanesEach) + lane / kLanesEach;
          Half* to = reinterpret_cast<Half*>(stage) + held * kPitch + columns[0];
          const i64 from = __shfl_sync(kAllLanes, offset, held);
#pragma unroll
          for (int j = 0; j < kPiecesEach; ++j)
            if (kPieces % kLanesEach == 0 || columns[j] < 2 * kHeadSize)
              ptx::copy_16(to + 8 * kLanesEach * j, caches[j] + from);
        }
      });
    }
  }

  static __device__ void load(Loader& loader) {
    loader.for_each_item([&](const Item& item) { load_item(loader, item); });
  }

  static __device__ void load(Prefetcher& prefetcher) {
    prefetcher.for_each_item([&](const Item& item) {
      for (u32 first = item.begin; first < item.end; first += kPositions) prefetcher.skip_stage();
    });
  }

  static __device__ float to_score(float product) {
    if constexpr (Op::kSoftCap != 0)
      return __fmul_rn(tanhf(product * (Op::kScale / Op::kSoftCap)), Op::kSoftCap * kLog2E);
    else
      return __fmul_rn(product, Op::kScale * kLog2E);
  }

  // Both products are transposed, so that the eight heads are the instruction's narrow side.
  static __device__ void attend_stage(const Half* stage, u32 positions, u32 lane,
                                      const uint4 (&queries)[kPerLane], Softmax& softmax) {
    float scores[kTiles][4] = {};
#pragma unroll
    for (int j = 0; j < kPerLane; ++j)
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        const Half* keys = stage + (16 * m + lane % 16) * kPitch + 32 * j + lane / 16 * 8;
        ptx::mma(scores[m], ptx::load_matrices(keys), queries[j].x, queries[j].y);
        ptx::mma(scores[m], ptx::load_matrices(keys + 16), queries[j].z, queries[j].w);
      }

#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const auto score = [&](int i) -> float& { return scores[i / 2][i % 2 * 2 + head]; };
      float peak = softmax.peak[head], sum = 0;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const bool live = 8 * i + lane / 4 < positions;
        score(i) = live ? to_score(score(i)) : ptx::minus_infinity();
        peak = fmaxf(peak, score(i));
      }
      peak = ptx::warp_max</*kStride=*/4>(peak);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) sum += score(i) = ptx::exp2(score(i) - peak);
      const float decay = ptx::exp2(softmax.peak[head] - peak);
      softmax.peak[head] = peak;
      softmax.sum[head] = fmaf(softmax.sum[head], decay, sum);
#pragma unroll
      for (auto& output : softmax.output) output[head] *= decay, output[2 + head] *= decay;
    }

#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      const u32 first = ptx::transpose(ptx::narrow_pair(scores[m][0], scores[m][1]));
      const u32 second = ptx::transpose(ptx::narrow_pair(scores[m][2], scores[m][3]));
      const Half* values =
          stage + (16 * m + lane / 16 * 8 + lane % 8) * kPitch + kHeadSize + lane / 8 % 2 * 8;
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i)
        ptx::mma(softmax.output[i], ptx::load_transposed_matrices(values + 16 * i), first, second);
    }
  }

  // Leaves this warp's softmax over its stages in the scratch space.
  static __device__ void attend_past(Worker& worker, const Item& item) {
    Scratch& scratch = worker.scratch<Scratch>();
    const u32 lane = worker.lane;
    uint4 queries[kPerLane];
#pragma unroll
    for (int j = 0; j < kPerLane; ++j)
      queries[j] = ptx::load_matrices(scratch.queries[lane % 8] + 32 * j + lane / 8 * 8);

    Softmax softmax;
#pragma unroll 1
    for (u32 first = item.begin, nth = 0; first < item.end; first += kPositions, ++nth) {
      const Half* stage = reinterpret_cast<const Half*>(worker.await_stage());
      u32 results = 0;
      if (nth % kWorkerWarps == worker.warp) {
        attend_stage(stage, item.end - first, lane, queries, softmax);
#pragma unroll
        for (const auto& output : softmax.output) results |= __float_as_uint(output[0]);
      }
      worker.release_stage_after(results);
      worker.ring.advance();
    }

#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const bool is_real = Op::kTaskHeads == 8 || lane % 4 * 2 < Op::kTaskHeads;
      float* shared = scratch.softmax[worker.warp][is_real ? lane % 4 * 2 + head : 0];
#pragma unroll
      for (int i = 0; i < kHeadSize / 8; ++i)
        if (is_real) shared[8 * i + lane / 4] = softmax.output[i / 2][i % 2 * 2 + head];
      if (is_real) shared[Scratch::kPeak] = softmax.peak[head];
      const float sum = ptx::warp_sum</*kStride=*/4>(softmax.sum[head]);
      if (is_real) shared[Scratch::kSum] = sum;
    }
  }

  // Joins the warps' softmaxes of this warp's head with the new token, and writes the result.
  static __device__ void finish_head(Worker& worker, const Item& item, u32 head, float new_score,
                                     Vector result) {
    const auto& softmaxes = worker.scratch<Scratch>().softmax;
    float peak = new_score;
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp)
      peak = fmaxf(peak, softmaxes[warp][worker.warp][Scratch::kPeak]);
    float sum = ptx::exp2(new_score - peak);
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) result.at[j] = __fmul_rn(result.at[j], sum);
#pragma unroll
    for (int warp = 0; warp < kWorkerWarps; ++warp) {
      const float* softmax = softmaxes[warp][worker.warp];
      const float weight = ptx::exp2(softmax[Scratch::kPeak] - peak);
      sum = fmaf(weight, softmax[Scratch::kSum], sum);
#pragma unroll
      for (int j = 0; j < kPerLane; ++j)
        result.at[j] = fmaf(weight, softmax[worker.lane + 32 * j], result.at[j]);
    }
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) result.at[j] = __fdividef(result.at[j], sum);

    if constexpr (Op::kMaxSplits == 1) {
      Half* output = worker.operand(Op::output, item.row) + head * kHeadSize + worker.lane;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) ptx::store(output + 32 * j, ptx::narrow(result.at[j]));
    } else {
      float* partial = worker.operand<float>(Op::output, item.row) +
                       (head * Op::kMaxSplits + item.split) * kPartialWidth<Op>;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j) ptx::store(partial + worker.lane + 32 * j, result.at[j]);
      if (worker.lane == 0) ptx::store(partial + kHeadSize, peak + __log2f(sum));
    }
  }

  // The step's slot is in the step's block table. In another table, only its block differs.
  static __device__ void write_cache(Worker& worker, u32 row, i64 slot, const Vector& key,
                                     const Vector& value) {
    const u32 block_size = worker.launch.step.block_size;  // slots fit 32 bits; offsets do not
    u32 block = u32(slot) / block_size;
    if constexpr (Op::block_table != kAbsent)
      block = ptx::load(blocks_of(worker, row) + worker.shared.rows[row].past / block_size);
    const i64 offset = cache_offset(worker, block, u32(slot) % block_size);
    key.put(worker.operand(Op::key_cache) + offset);
    value.put(worker.operand(Op::value_cache) + offset);
  }

  // The new token, which belongs to a row's first split.
  struct Token {
    float score = ptx::minus_infinity();
    Vector value{};
  };

  // Leaves this warp's head of the row's query in the scratch space.
  static __device__ Token begin_row(Worker& worker, const Item& item, u32 head) {
    const u32 first_head = worker.tile().begin, kv_head = first_head / Op::kGroupSize;
    Vector query, key, value, query_norm{}, key_norm{}, cos_sin{};
    if constexpr (Op::query_norm != kAbsent)
      query_norm = Vector::fetch(worker.operand(Op::query_norm)),
      key_norm = Vector::fetch(worker.operand(Op::key_norm));
    worker.poll([&] {
      query = Vector::fetch(worker.operand(Op::query, item.row) + head * kHeadSize);
      key = Vector::fetch(worker.operand(Op::key, item.row) + kv_head * kHeadSize);
      value = Vector::fetch(worker.operand(Op::value, item.row) + kv_head * kHeadSize);
      if constexpr (Op::rotary != kAbsent)
        cos_sin =
            Vector::template fetch<Op::kRotaryWidth>(worker.operand<float>(Op::rotary, item.row));
      Written written;
#pragma unroll
      for (int j = 0; j < kPerLane; ++j)
        written.see(query.at[j]), written.see(key.at[j]), written.see(value.at[j]),
            written.see(cos_sin.at[j]);
      return written.all();
    });
    query = query.prepared(query_norm, cos_sin);
    key = key.prepared(key_norm, cos_sin);
    query.put(worker.scratch<Scratch>().queries[worker.warp]);
    if (item.split) return {};

    const i64 slot = worker.shared.rows[item.row].slot;
    if (worker.warp == kWorkerWarps - 1 && first_head % Op::kGroupSize == 0 && slot >= 0)
      write_cache(worker, item.row, slot, key, value);
    return {to_score(query.dot(key)), value};
  }

  static __device__ void run(Worker& worker) {
    // Warp w prepares and finishes head w. Spare warps repeat the last head and write nothing.
    const Tile tile = worker.tile();
    const u32 head = min(tile.begin + worker.warp, tile.end - 1);
    u32 row = kNone;  // a row's splits come in ascending order, so its first begins it
    worker.await_inputs();
    worker.for_each_item([&](const Item& item) {
      const Token token = item.row == row ? Token{} : begin_row(worker, item, head);
      row = item.row;
      worker.sync();  // the queries are written, and the previous item's softmaxes have been read
      attend_past(worker, item);
      worker.sync();  // the softmaxes are written, and the queries have been read
      if (tile.begin + worker.warp < tile.end)
        finish_head(worker, item, head, token.score, token.value);
    });
  }
};

}  // namespace mpk
