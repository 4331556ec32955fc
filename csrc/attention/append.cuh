// This is the workers' part of attention where a request may have several rows. An item serves a
// group of rows (see groups.cuh), whose queries are numbered by row and then by head.
//
// The cache lacks the keys and values of a row's siblings, so the workers put those in the scratch
// space. Each lane of an ldmatrix gives the address of one position, so a slice can mix the two:
//
//     position   ...  61  62  63 | 64  65 | 66  67  68  69 | 70  ...  95
//     is in          ring stage  | stage  |  scratch space | no query's sight
//
// Every position thus meets the same arithmetic as in decode.cuh, and a row gets the same bits.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/groups.cuh"
#include "attention/new_token.cuh"

namespace mpk {

template <class Op>
struct AppendAttention {
  using Cache = KvCache<Op>;
  using Softmax = OnlineSoftmax<Op>;
  using Scales = typename Cache::Scales;
  static constexpr u32 kPositions = Op::kSlicePositions;
  static constexpr u32 kHeads = Op::kTileHeads;
  static constexpr u32 kBlocks = ceil_div(Op::kGroupRows * kHeads, MMA_N);  // Each has a softmax.

  struct Scratch {
    WarpSoftmaxes<Op, Op::kEpilogueQueries> softmaxes;
    typename Softmax::StoredQuery queries[kBlocks * MMA_N];
    // Entry i is the key and value of the i-th row that the cache lacks, padded as in a stage.
    alignas(16) char new_kv[Op::kMaxQueries][2 * Cache::kHeadBytes + 16];
    float own_scores[kBlocks * MMA_N];
  };

  // A warp takes each of the request's rows that the group has or sees.
  static __device__ void begin_group(Worker& worker, const Item& item, u32 size, Scales scales) {
    Scratch& scratch = worker.scratch<Scratch>();
    const Tile tile = worker.tile();
    const Siblings siblings = worker.shared.siblings[item.row];
    const u32 first_row = item.row - uncached_siblings<Op>(worker, item.row);
    const u32 end_row = item.row + (Op::kSeesLaterQueries ? 1 + siblings.later : size);
#pragma unroll 1
    for (u32 row = first_row + worker.warp; row < end_row; row += kWorkerWarps) {
      // A tile with fewer heads repeats its last.
      NewToken<Op, kHeads> token(worker, row,
                                 [&](u32 i) { return min(tile.begin + i, tile.end - 1); });
      token.round_as_stored(scales);
      Cache::store(token.key, scratch.new_kv[row - first_row]);
      Cache::store(token.value, scratch.new_kv[row - first_row] + Cache::kHeadBytes);
      if (row - item.row >= size) continue;

#pragma unroll
      for (u32 i = 0; i < kHeads; ++i) {
        const u32 query = (row - item.row) * kHeads + i;
        Softmax::store_query(token.queries[i], scratch.queries[query]);
        const float score = Softmax::to_score(token.queries[i].dot(token.key), scales.key);
        if (worker.lane == 0) scratch.own_scores[query] = score;
      }
      token.append_if(item.split == 0, worker, tile.begin, row);
    }
  }

  // This takes the slice that starts at position `first` into each softmax that has a query.
  static __device__ void attend_slice(Worker& worker, const Item& item, u32 size, u32 first,
                                      const char* staged, Softmax (&softmaxes)[kBlocks],
                                      float key_scale) {
    const Scratch& scratch = worker.scratch<Scratch>();
    const u32 cached = cached_length<Op>(worker, item.row);
    const u32 first_past = worker.shared.rows[item.row].past;
    // The last position stands in for those past the end, since no value may be NaN.
    const auto locate = [&](int t, u32 in_tile, u32 byte) {
      const u32 i = MMA_M * t + in_tile;
      const u32 position = min(first + i, item.end - 1);
      return byte +
             (position < cached ? staged + i * Cache::kPitch : scratch.new_kv[position - cached]);
    };
#pragma unroll
    for (u32 block = 0; block < kBlocks; ++block) {
      if (block * MMA_N >= size * kHeads) break;
      const auto is_visible = [&](u32 i, int h) {
        const u32 past = first_past + (block * MMA_N + worker.lane % 4 * 2 + h) / kHeads;
        const u32 position = first + i;
        return position < item.end && position >= window_start<Op>(past) &&
               (Op::kSeesLaterQueries ? position != past : position < past);
      };
      const typename Softmax::template Queries<> queries(scratch.queries + block * MMA_N,
                                                         worker.lane);
      softmaxes[block].update(locate, is_visible, worker.lane, queries, key_scale);
    }
  }

  // Main loop: the warps take the slices round-robin. Positions that are all new have no stage.
  static __device__ void attend(Worker& worker, const Item& item, u32 size,
                                Softmax (&softmaxes)[kBlocks], float key_scale) {
    const u32 cached = cached_length<Op>(worker, item.row);
    const u32 slice = worker.warp % Cache::kSlices;
    u32 own = item.begin + worker.warp * kPositions;  // This warp's next slice starts here.
#pragma unroll 1
    for (u32 first = item.begin; first < item.end; first += Cache::kStagePositions) {
      const bool has_stage = first < cached;
      const char* stage = has_stage ? worker.await_stage() : nullptr;
      u32 read_bits = 0;
      if (own == first + slice * kPositions && own < item.end) {
        const char* staged = stage + slice * 2 * Cache::kHeadBytes;
        attend_slice(worker, item, size, own, staged, softmaxes, key_scale);
#pragma unroll
        for (const Softmax& softmax : softmaxes) read_bits |= softmax.read_bits();
        own += kWorkerWarps * kPositions;
      }
      if (has_stage) {
        worker.release_stage_after(read_bits);
        worker.ring.advance();
      }
    }
  }

  // A row's own token belongs to its first split. In the others it has no weight.
  static __device__ void finish_query(Worker& worker, const Item& item, u32 query,
                                      float value_scale) {
    const Scratch& scratch = worker.scratch<Scratch>();
    const u32 row = item.row + query / kHeads;
    const u32 head = worker.tile().begin + query % kHeads;
    if (head >= worker.tile().end) return;
    const char* own_kv =
        scratch.new_kv[Op::kFollowsStore ? row - item.row : worker.shared.siblings[row].earlier];
    const float score = item.split ? ptx::minus_infinity() : scratch.own_scores[query];
    const Head<Op> value =
        item.split ? Head<Op>{} : Cache::load_stored(own_kv + Cache::kHeadBytes, worker.lane);
    scratch.softmaxes.finish(worker, row, head, item.split, score, value, value_scale);
  }

  // Epilogue: it takes as many queries at a time as the scratch space holds.
  static __device__ void finish(Worker& worker, const Item& item, u32 size,
                                Softmax (&softmaxes)[kBlocks], float value_scale) {
#pragma unroll 1
    for (u32 first = 0; first < size * kHeads; first += Op::kEpilogueQueries) {
      // Shift the next block's softmax down, so that this loop need not be unrolled.
      if (first && first % MMA_N == 0) {
#pragma unroll
        for (u32 block = 0; block + 1 < kBlocks; ++block) softmaxes[block] = softmaxes[block + 1];
      }
      worker.scratch<Scratch>().softmaxes.store(worker, softmaxes[0], first % MMA_N);
      worker.sync();  // The softmaxes are stored.
      if (worker.warp < Op::kEpilogueQueries && first + worker.warp < size * kHeads)
        finish_query(worker, item, first + worker.warp, value_scale);
      __syncwarp();
      worker.sync();  // All that these queries need of the scratch space has been read.
    }
  }

  static __device__ void run(Worker& worker) {
    // An SM gets a group's splits in ascending order, so split 0 always begins its group.
    u32 row = kNone;
    const Scales scales = Cache::load_scales(worker);
    worker.await_inputs();
    RowGroups<Op> groups(worker, 0);
    worker.for_each_item([&](const Item& item) {
      if constexpr (kWideSteps) groups = {worker, 32 * block_of_row(item.row)};
      const u32 size = groups.size(item.row);
      if (item.row != row) {
        begin_group(worker, item, size, scales);
        worker.sync();  // The queries, keys and values are stored.
      }
      row = item.row;
      Softmax softmaxes[kBlocks];
      attend(worker, item, size, softmaxes, scales.key);
      finish(worker, item, size, softmaxes, scales.value);
    });
  }
};

}  // namespace mpk
