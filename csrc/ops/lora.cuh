// A LoRA adapter adds B * (A * x) to a projection of x. Each row of the batch has its own adapter,
// or none, and both factors are read from the engine's slots.
//
//     a few SMs     Shrink          A * x --------+
//                                                 v
//     the others    AdaptedLinear   W * x ---> epilogue: W * x + B * (A * x)
//
// Both start on the same input. The shrink is the shorter, so the epilogue finds its result there,
// and the layer's chain of dependencies is no longer than without adapters.
#pragma once

#include "ops/linear.cuh"

namespace mpk {

// Shrink is one GEMM of all rows with the A of every adapter in the batch. A row keeps only its own
// adapter's results. A fused projection, such as QKV, has an A for each of its slices:
//
//            <------------ slice 0 ------------> <------------ slice 1 ------------>
//     N      | 1st adapter    | 2nd adapter     | 1st adapter     | 2nd adapter    | ...
//            <---- kRank ---->
//
// So N is known only at run time, and each part of the tile takes an even run of its MMA tiles.
template <class Op>
struct Shrink : Body {
  using Stage = typename Op::Format::Stage;
  static constexpr u32 kStreams = streams_for<Op>(kMBlocks);
  static_assert(Stage::kTiles == 1 && Op::kRank % MMA_N == 0, "a stage has rows of a single A");
  static_assert(kRowLimit <= kMaxAdaptedRows);

  // An index of N stands for this row of one A.
  struct Place {
    u32 slice;
    u32 slot;
    u32 row;
  };

  static __device__ Place place_of(const Role& role, u32 index) {
    const Adapters& adapters = role.launch.adapters;
    const u32 matrix = index / Op::kRank;
    return {matrix / adapters.count, adapters.active[matrix % adapters.count], index % Op::kRank};
  }

  // It is empty if there are fewer MMA tiles than parts.
  static __device__ NBlock first_n_block(const Role& role) {
    const Tile tile = role.tile();
    const u32 tiles = tile.end / MMA_N * role.launch.adapters.count;
    const auto start_of = [&](u32 part) { return tiles * part / tile.parts * MMA_N; };
    return {start_of(tile.part), start_of(tile.part + 1), /*is_gated=*/false};
  }

  template <class Producer>
  static __device__ void load(Producer& producer) {
    const u32 k = producer.arguments().size;
    for (NBlock n_block = first_n_block(producer); n_block.has(0); n_block.advance()) {
#pragma unroll 1
      for (u32 first_k = 0; first_k < k; first_k += BLOCK_K) {
#pragma unroll 1
        for (u32 stream = 0; stream < kStreams; ++stream) {
#pragma unroll 1
          for (u32 n = 0; n < BLOCK_N && n_block.has(n); n += MMA_N) {
            const Place place = place_of(producer, n_block.output(n));
            const int a = Op::a_0 + place.slice;
            const WeightRows rows{reinterpret_cast<const char*>(producer.operand(a, place.slot)), 0,
                                  Stage::bytes_of(u32(producer.stride(a, 1)))};
            Stage::load(producer, rows, {place.row, first_k}, {place.row + MMA_N, k});
          }
        }
      }
    }
  }

  static __device__ void write_outputs(Worker& worker, const NBlock& n_block,
                                       const BatchFragments<Op>& input, u32 first_row) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const u32 m = worker.warp + kWorkerWarps * i;
      const u32 row = first_row + m;
      if (row >= worker.rows()) continue;
      const float scale = norm_scale(input, m);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const u32 n = worker.lane + 32 * j;
        const Place place = place_of(worker, n_block.output(n));
        if (n_block.has(n) && place.slot == worker.launch.adapters.by_row[row])
          worker.write(worker.operand<float>(Op::output, row) + place.slice * Op::kRank + place.row,
                       reduce_split_k(worker, m, n) * scale);
      }
    }
  }

  static __device__ void run(Worker& worker) {
    NBlock n_block = first_n_block(worker);
    if (!n_block.has(0)) return worker.await_inputs();
    BatchGemm<Op> gemm{worker};
    gemm.begin();
    do {
      Accumulators acc;
      Accumulators other_acc;
      gemm.multiply(n_block, /*needs_squares=*/true, acc, other_acc);
#pragma unroll 1
      for (u32 first_row = 0; first_row < kMBlocks * BLOCK_M; first_row += BLOCK_M) {
        if (first_row) acc = other_acc;
        worker.sync();  // Any old partials have been read.
        store_partials<typename Op::Format>(worker, first_row, worker.rows(), acc);
        worker.sync();  // Every warp's partials are stored.
        write_outputs(worker, n_block, gemm.input, first_row);
        __syncwarp();  // The lanes must leave the loop together (see Worker::for_each_index).
      }
    } while (n_block.advance());
  }
};

// Expand finds B * (A * x) for a thread's outputs [i][j] of Linear's epilogue. A lane loads B's row
// for each of its outputs, and one element of A * x, which the warp shares by shuffles.
template <class Op>
class Expand {
 public:
  __device__ Expand(const Worker& worker, const NBlock& n_block, u32 first_row) {
    u32 slots[kLaneRows];
    bool has_adapter = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const u32 row = row_of(worker, first_row, i);
      slots[i] = row < worker.rows() ? worker.launch.adapters.by_row[row] : kNoAdapter;
      has_adapter |= slots[i] != kNoAdapter;
    }
    if (!has_adapter) return;
#pragma unroll 1
    for (u32 first = 0; first < Op::kRank; first += kAtOnce)
      add_ranks(worker, n_block, first_row, slots, first);
  }

  __device__ float added_to(float y, int i, int j) const { return y + sums[i][j]; }

 private:
  // One trip to L2 covers this much of the rank. A lean kernel has registers for only one vector.
  static constexpr u32 kMost = kDoubleBuffered ? 32 / kLaneRows : 8;
  static constexpr u32 kAtOnce = Op::kRank % kMost == 0 ? kMost : Op::kRank % 16 == 0 ? 16 : 8;

  float sums[kLaneRows][2] = {};

  static __device__ u32 row_of(const Worker& worker, u32 first_row, int i) {
    return first_row + worker.warp + kWorkerWarps * i;
  }

  __device__ void add_ranks(const Worker& worker, const NBlock& n_block, u32 first_row,
                            const u32 (&slots)[kLaneRows], u32 first) {
    // Issue the loads of B, which then overlap the poll.
    uint4 b[kLaneRows][2][kAtOnce / 8] = {};
    for_each_output([&](int i, int j) {
      const u32 n = worker.lane + 32 * j;
      if (slots[i] == kNoAdapter || !n_block.has(n)) return;
      const int id = n_block.is_up(32 * j) ? Op::up_b : Op::b;
      const Half* row = worker.operand(id, n_block.output(n)) + slots[i] * worker.stride(id, 1);
#pragma unroll
      for (int v = 0; v < kAtOnce / 8; ++v)
        b[i][j][v] = ptx::load(reinterpret_cast<const uint4*>(row + first) + v);
    });

    // Wait for the shrink. It never writes a row that has no adapter.
    float shrunk[kLaneRows][2] = {};
    worker.poll([&] {
      Written written;
      for_each_output([&](int i, int j) {
        if (slots[i] == kNoAdapter) return;
        const float* row = worker.operand<float>(Op::shrunk, row_of(worker, first_row, i));
        const u32 slice = n_block.is_up(32 * j);
        shrunk[i][j] = ptx::load(row + slice * Op::kRank + first + worker.lane % kAtOnce);
      });
      for_each_output([&](int i, int j) { written.see(shrunk[i][j]); });
      return written.all();
    });

    // Multiply, in the order of the rank.
    for_each_output([&](int i, int j) {
#pragma unroll
      for (int r = 0; r < kAtOnce; r += 2) {
        const uint4 vector = b[i][j][r / 8];
        const u32 pairs[] = {vector.x, vector.y, vector.z, vector.w};
        const float2 weights = ptx::widen_pair(pairs[r / 2 % 4]);
        sums[i][j] = fmaf(weights.x, __shfl_sync(kAllLanes, shrunk[i][j], r), sums[i][j]);
        sums[i][j] = fmaf(weights.y, __shfl_sync(kAllLanes, shrunk[i][j], r + 1), sums[i][j]);
      }
    });
  }

  template <class Visit>
  static __device__ void for_each_output(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) visit(i / 2, i % 2);
  }
};

template <class Op>
struct AdaptedLinear : Linear<Op, Expand<Op>> {
  // The epilogue reads the tile's rows of each B directly, so they are brought into L2 first.
  template <class Producer>
  static __device__ void load(Producer& producer) {
    const Adapters& adapters = producer.launch.adapters;
    const Tile tile = producer.tile();
    const u32 bytes = (tile.end - tile.begin) * Op::kRank * sizeof(Half);
    const auto prefetch = [&](int id, u32 slot) {
      if (producer.has(id) && producer.lane == 0)
        ptx::prefetch_l2(producer.operand(id, tile.begin) + slot * producer.stride(id, 1), bytes);
    };
#pragma unroll 1
    for (u32 i = 0; i < adapters.count; ++i) {
      prefetch(Op::b, adapters.active[i]);
      prefetch(Op::up_b, adapters.active[i]);
      __syncwarp();
    }
    Linear<Op, Expand<Op>>::load(producer);
  }
};

}  // namespace mpk
