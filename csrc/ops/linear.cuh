// Linear is a GEMM with a fused prologue and epilogue. All but the product is optional:
//
//     y      = norm(input) * weight^T + bias
//     y      = silu_or_gelu(y) * (norm(input) * up_weight^T + up_bias)
//     output = residual + soft_cap(scale * y)
//
// All projections of one weight format share a copy of the code, which keeps it in the instruction
// cache. A task's arguments are K and the norm's epsilon. gemm/shapes.cuh shows the tiling.
#pragma once

#include "gemm/batch.cuh"
#include "gemm/epilogue.cuh"
#include "runtime/body.cuh"

namespace mpk {

// An update changes the product's outputs [i][j] in the epilogue. lora.cuh has the only real one.
struct NoUpdate {
  __device__ NoUpdate(const Worker&, const NBlock&, u32 /*first_row*/) {}
  __device__ float added_to(float y, int /*i*/, int /*j*/) const { return y; }
};

template <class Op, class Update = NoUpdate>
struct Linear : Body {
  using Stage = typename Op::Format::Stage;
  static constexpr u32 kStreams = streams_for<Op>(kMBlocks);

  static __device__ NBlock first_n_block(const Role& role) {
    return {role.tile().begin, role.tile().end, role.has(Op::up_weight)};
  }

  // The loader and the prefetcher run this producer loop.

  template <class Producer>
  static __device__ void load(Producer& producer) {
    const u32 k = producer.arguments().size;
    if (producer.has(Op::norm) && producer.lane == 0)
      ptx::prefetch_l2(producer.operand(Op::norm), k * sizeof(Half));
    NBlock n_block = first_n_block(producer);
    // A gated GEMM's two matrices trade places after each use.
    auto rows = Stage::template find<Op>(producer, false);
    auto other_rows = Stage::template find<Op>(producer, n_block.is_gated);
    do {
      const Corner end{min(n_block.begin + n_block.num_outputs(), n_block.tile_end), k};
#pragma unroll 1
      for (u32 first_k = 0; first_k < k; first_k += BLOCK_K) {
#pragma unroll 1
        for (u32 stream = 0; stream < kStreams; ++stream) {
#pragma unroll 1
          for (u32 matrix = 0; matrix <= n_block.is_gated; ++matrix) {
            Stage::load(producer, rows, {n_block.begin, first_k}, end);
            swap(rows, other_rows);
          }
        }
      }
    } while (n_block.advance());
  }

  // The workers run the rest.

  // In the epilogue a thread has outputs [i][j], at m = warp + 8 i and n = lane + 32 j. It adds
  // these to them.
  struct Addends {
    Half bias[2];
    Half residual[2][2];
    Half remainder[2][2];
  };

  // This issues the loads and does not wait. The residual may still hold sentinels.
  static __device__ Addends fetch_addends(const Worker& worker, const NBlock& n_block,
                                          u32 first_row) {
    Addends addends{};
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (!n_block.has(worker.lane + 32 * j)) continue;
      const u32 output = n_block.output(worker.lane + 32 * j);
      if (worker.has(Op::bias)) {
        const int bias = n_block.is_up(32 * j) ? Op::up_bias : Op::bias;
        addends.bias[j] = ptx::load(worker.operand(bias) + output);
      }
      if (worker.has(Op::residual)) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          const u32 row = first_row + worker.warp + kWorkerWarps * i;
          if (row >= worker.rows()) continue;
          addends.residual[i][j] = ptx::load(worker.operand(Op::residual, row) + output);
          if (worker.has(Op::residual_remainder))
            addends.remainder[i][j] =
                ptx::load(worker.operand(Op::residual_remainder, row) + output);
        }
      }
    }
    return addends;
  }

  static __device__ void await_addends(const Worker& worker, const NBlock& n_block, u32 first_row,
                                       Addends& addends) {
    worker.poll([&] {
      Written written;
#pragma unroll
      for (int i = 0; i < 2 * kLaneRows; ++i) {
        written.see(addends.residual[i / 2][i % 2]);
        written.see(addends.remainder[i / 2][i % 2]);
      }
      if (!written.all()) addends = fetch_addends(worker, n_block, first_row);
      return written.all();
    });
  }

  static __device__ void write_outputs(Worker& worker, const NBlock& n_block,
                                       const BatchFragments<Op>& input, u32 first_row,
                                       const Addends& addends, const Update& update) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const u32 m = worker.warp + kWorkerWarps * i;
      if (first_row + m >= worker.rows()) continue;

      // Reduce over the warps, and apply the norm's scale, the bias and the gate.
      const float scale = norm_scale(input, m);
      float y[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float product = reduce_split_k(worker, m, worker.lane + 32 * j);
        y[j] = update.added_to(product * scale + ptx::widen(addends.bias[j]), i, j);
      }
      if (n_block.is_gated) y[0] = silu_or_gelu<Op>(worker, y[0]) * y[1];

      // Scale, cap, add the residual with its remainder, and store.
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const u32 n = worker.lane + 32 * j;
        if (n_block.has(n) && !n_block.is_up(n)) {
          const float residual =
              ptx::widen(addends.residual[i][j]) + ptx::widen(addends.remainder[i][j]);
          const float sum = scale_and_cap<Op>(worker, y[j]) + residual;
          store_sum<Op>(worker, first_row + m, n_block.output(n), sum);
        }
      }
    }
  }

  static __device__ void run(Worker& worker) {
    NBlock n_block = first_n_block(worker);
    BatchGemm<Op> gemm{worker};
    gemm.begin();

    for (bool is_first_n_block = true; is_first_n_block || n_block.advance();
         is_first_n_block = false) {
      // The addends load during the main loop, unless two m-blocks need all of its registers.
      Addends addends;
      if (kMBlocks == 1) addends = fetch_addends(worker, n_block, 0);

      // The sums of squares stay in the scratch space, unless two m-blocks take turns there.
      const bool needs_squares = is_first_n_block || kMBlocks > 1;
      Accumulators acc;
      Accumulators other_acc;
      gemm.multiply(n_block, needs_squares, acc, other_acc);

      // Epilogue: it takes one m-block at a time, after one trip to L2 for the addends of both.
      Addends other_addends;
      if (kMBlocks > 1) {
        addends = fetch_addends(worker, n_block, 0);
        other_addends = fetch_addends(worker, n_block, BLOCK_M);
      }
#pragma unroll 1
      for (u32 first_row = 0; first_row < kMBlocks * BLOCK_M; first_row += BLOCK_M) {
        if (first_row) {
          acc = other_acc;
          addends = other_addends;
        }
        if (first_row || !is_first_n_block) worker.sync();  // The old partials have been read.
        store_partials<typename Op::Format>(worker, first_row, worker.rows(), acc, needs_squares);
        const Update update(worker, n_block, first_row);
        await_addends(worker, n_block, first_row, addends);
        worker.sync();  // Every warp's partials are stored.
        write_outputs(worker, n_block, gemm.input, first_row, addends, update);
        __syncwarp();  // The lanes must leave the loop together (see Worker::for_each_index).
      }
    }
  }
};

}  // namespace mpk
