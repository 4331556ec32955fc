// In a wide step an SM takes many rows, and would wait for L2 at the start of each. So the feeder
// prepares each item's own token, while the workers attend to the past of earlier items. The
// arithmetic is that of decode.cuh.
#pragma once

#include "attention/decode.cuh"
#include "runtime/feeder.cuh"

namespace mpk {

constexpr int kLargestFedHead = 128;  // The feeder lacks the registers for more.

template <class Op>
struct FedAttention {
  using Decode = DecodeAttention<Op>;
  using Cache = KvCache<Op>;
  using Softmax = OnlineSoftmax<Op>;

  // The feeder's registers hold so many queries at a time.
  static constexpr u32 kBatch = Op::kTileHeads < 4 ? Op::kTileHeads : 4;

  struct Prepared {
    alignas(16) typename Softmax::StoredQuery queries[MMA_N];
    alignas(16) char value[Cache::kHeadBytes];
    float scores[MMA_N];
  };

  // Entry i belongs to entry i of the item queue, which keeps the feeder from overwriting it early.
  struct Scratch {
    typename Decode::Scratch decode;  // It must come first, where attend_past expects it.
    Prepared prepared[kItemQueueSize];
  };

  static __device__ Prepared& prepared_for(const Role& role) {
    return role.scratch<Scratch>().prepared[role.item_queue.index()];
  }

  // A tile with fewer heads repeats its last.
  static __device__ void prepare(Feeder& feeder, const Item& item, u32 first,
                                 typename Cache::Scales scales) {
    const Tile tile = feeder.tile();
    Prepared& to = prepared_for(feeder);
    NewToken<Op, kBatch> token(feeder, item.row,
                               [&](u32 i) { return min(tile.begin + first + i, tile.end - 1); });
    token.round_as_stored(scales);
#pragma unroll
    for (u32 i = 0; i < kBatch; ++i) {
      Softmax::store_query(token.queries[i], to.queries[first + i]);
      const float score = Softmax::to_score(token.queries[i].dot(token.key), scales.key);
      if (feeder.lane == 0) to.scores[first + i] = score;
    }
    if (first + kBatch < Op::kTileHeads) return;
    Cache::store(token.value, to.value);
    feeder.hand_over();
    token.append_if(item.split == 0, feeder, tile.begin, item.row);
  }

  static __device__ void feed(Feeder& feeder) {
    const auto scales = Cache::load_scales(feeder);
    feeder.start_task();
    feeder.for_each_item([&](const Item& item) {
#pragma unroll 1
      for (u32 first = 0; first < Op::kTileHeads; first += kBatch)
        prepare(feeder, item, first, scales);
    });
  }

  // A row's own token belongs to its first split. In the others it has no weight.
  static __device__ void run(Worker& worker) {
    const u32 head = worker.tile().begin + worker.warp;
    const auto scales = Cache::load_scales(worker);
    worker.await_inputs();
    worker.for_each_item([&](const Item& item) {
      const Prepared& own = prepared_for(worker);
      worker.await_fed_inputs();
      worker.sync();  // The previous item's softmaxes have been read.
      Decode::attend_past(worker, item, own.queries, scales.key);
      worker.sync();  // The softmaxes are stored.
      if (head < worker.tile().end) {
        const float score = item.split ? ptx::minus_infinity() : own.scores[worker.warp];
        const Head<Op> value = item.split ? Head<Op>{} : Cache::load_stored(own.value, worker.lane);
        worker.scratch<Scratch>().decode.softmaxes.finish(worker, item.row, head, item.split, score,
                                                          value, scales.value);
      }
      worker.release_fed_inputs();
    });
  }
};

}  // namespace mpk
