// This is the workers' part of attention where each request has one row. Warp w prepares and
// finishes the tile's head w, and in between every warp attends for all heads.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/new_token.cuh"

namespace mpk {

template <class Op>
struct DecodeAttention {
  using Cache = KvCache<Op>;
  using Softmax = OnlineSoftmax<Op>;
  using Scales = typename Cache::Scales;
  static constexpr int kPositions = Op::kSlicePositions;
  // The scratch space has room for the spare warps' queries too, unless heads are wide.
  static constexpr u32 kStoredQueries = Softmax::kIsWide ? Op::kTaskHeads : MMA_N;

  struct Scratch {
    // Storing all eight of an MMA's queries saves a predicate. A small scratch space has room only
    // for the tile's own heads.
    WarpSoftmaxes<Op, kHasSmallScratch ? Op::kTileHeads : Op::kTaskHeads> softmaxes;
    typename Softmax::StoredQuery queries[kStoredQueries];
  };

  // A row's own token belongs to its first split. In the others it has no weight.
  struct OwnToken {
    float score = ptx::minus_infinity();
    Head<Op> value{};
  };

  // This leaves the row's query for this warp's head in the scratch space.
  static __device__ OwnToken begin_row(Worker& worker, const Item& item, u32 head, Scales scales) {
    const u32 first_head = worker.tile().begin;
    NewToken<Op, 1> token(worker, item.row, [&](u32) { return head; });
    if (!Softmax::kIsWide || worker.warp < kStoredQueries)
      Softmax::store_query(token.queries[0], worker.scratch<Scratch>().queries[worker.warp]);
    if (item.split) return {};
    token.round_as_stored(scales);
    token.append_if(worker.warp == kWorkerWarps - 1, worker, first_head, item.row);
    return {Softmax::to_score(token.queries[0].dot(token.key), scales.key), token.value};
  }

  // This leaves the warp's softmax over its own slices in the scratch space.
  static __device__ void attend_past(Worker& worker, const Item& item,
                                     const typename Softmax::StoredQuery* stored, float key_scale) {
    // Load the queries of all heads as B operands.
    Scratch& scratch = worker.scratch<Scratch>();
    const u32 lane = worker.lane;
    const typename Softmax::template Queries<kStoredQueries> queries(stored, lane);

    // Main loop: every warp awaits and releases each stage, and one of them reads each slice.
    Softmax softmax;
    const u32 start = window_start<Op>(worker.shared.rows[item.row].past);
    const u32 slice = worker.warp % Cache::kSlices;
    u32 own = item.begin + worker.warp * kPositions;  // This warp's next slice starts here.
#pragma unroll 1
    for (u32 first = item.begin; first < item.end; first += Cache::kStagePositions) {
      const char* stage = worker.await_stage();
      u32 read_bits = 0;
      if (own == first + slice * kPositions && own < item.end) {
        const char* from = stage + slice * 2 * Cache::kHeadBytes;
        const u32 positions = item.end - own;
        const auto locate = [&](int t, u32 i, u32 byte) {
          if constexpr (!Cache::kPadsSlices)
            return from + (min(MMA_M * t + i, positions - 1) * Cache::kPitch + byte);
          return from + MMA_M * t * Cache::kPitch + (i * Cache::kPitch + byte);
        };
        const auto is_visible = [&](u32 i, int) { return positions > i && own + i >= start; };
        softmax.update(locate, is_visible, lane, queries, key_scale);
        read_bits = softmax.read_bits();
        own += kWorkerWarps * kPositions;
      }
      worker.release_stage_after(read_bits);
      worker.ring.advance();
    }
    scratch.softmaxes.store(worker, softmax);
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
      const OwnToken own = item.row == row ? OwnToken{} : begin_row(worker, item, head, scales);
      row = item.row;
      worker.sync();  // The queries are stored, and the previous item's softmaxes have been read.
      attend_past(worker, item, worker.scratch<Scratch>().queries, scales.key);
      worker.sync();  // The softmaxes are stored, and the queries have been read.
      if (tile.begin + worker.warp < tile.end)
        worker.scratch<Scratch>().softmaxes.finish(worker, item.row, head, item.split, own.score,
                                                   own.value, scales.value);
      __syncwarp();
    });
  }
};

}  // namespace mpk
