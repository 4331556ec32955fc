// This is the GEMM's main loop for the rows of the batch in their order, which Linear runs.
//
// More than BLOCK_M rows make a second m-block, which reads the same stages again. So the weights
// stream once, and a row's bits do not depend on the size of the batch.
#pragma once

#include "gemm/m_blocks.cuh"

namespace mpk {

constexpr u32 kMBlocks = ceil_div(kRowLimit, BLOCK_M);
static_assert(kMBlocks <= 2, "the main loop has accumulators for two m-blocks");

template <class Op>
struct BatchGemm {
  Worker& worker;
  BatchFragments<Op> input{{worker}};

  // The norm's weight is loaded before the wait for the task's inputs, and the activations after.
  __device__ void begin() {
    if (kDoubleBuffered) input.seek(0, 0);
    worker.await_inputs();
    if (kDoubleBuffered) input.fetch();
  }

  __device__ void multiply(const NBlock& n_block, bool needs_squares, Accumulators& acc,
                           Accumulators& other_acc) {
    const u32 tiles = n_block.tile_mask();
    if (kMBlocks > 1) begin_turns(worker);
#pragma unroll 1
    for (u32 k_block = 0; k_block < input.num_k_blocks; k_block += input.k_blocks_at_once()) {
      const auto first_stage = worker.ring;
#pragma unroll 1
      for (u32 m_block = 0; m_block < kMBlocks; ++m_block) {
        // Wait for the activations, and make the A operands.
        if (!kDoubleBuffered) {
          input.clear();
          input.seek(k_block, m_block);
          input.fetch();
        }
        input.await();
        const MmaOperands<Op> operands(input, needs_squares);
        if (kDoubleBuffered) fetch_after(n_block, k_block, m_block);

        // Multiply by the weights. Each m-block starts from the same stage.
        if (kRereadsStages<Op>) worker.ring = first_stage;
        multiply_k_blocks(tiles, k_block, operands, m_block + 1 == kMBlocks, acc);
        if (kMBlocks > 1) take_turns(worker, acc, other_acc);
      }
    }
    if (kMBlocks > 1) end_turns(worker, other_acc);
  }

 private:
  // This fetches the activations of the next m-block, k-block or n-block, if there is one.
  __device__ void fetch_after(const NBlock& n_block, u32 k_block, u32 m_block) {
    const u32 next_k_block = k_block + input.k_blocks_at_once();
    const bool is_last_m_block = m_block + 1 == kMBlocks;
    const bool is_last_k_block = next_k_block >= input.num_k_blocks;
    if (is_last_m_block && is_last_k_block && n_block.is_last()) return;
    const u32 wrapped_k_block = is_last_k_block ? 0 : next_k_block;
    input.seek(is_last_m_block ? wrapped_k_block : k_block, is_last_m_block ? 0 : 1);
    input.fetch();
  }

  // This multiplies the k-blocks that were fetched together, from `first` on.
  __device__ void multiply_k_blocks(u32 tiles, u32 first, const MmaOperands<Op>& operands,
                                    bool is_last_m_block, Accumulators& acc) {
    const u32 end = min(first + input.k_blocks_at_once(), input.num_k_blocks);
    u32 k_block = first;
#pragma unroll 1
    do {
      // Multiply by each of its stages. Only the MMA rows that hold this k-block get a true sum.
      for_each_stage<Op>(tiles, [&](int t) {
        multiply_stage(worker, tiles >> t, input.vectors_in(k_block), operands, is_last_m_block,
                       acc.c + t);
      });

      // Add its squares, from the lane that holds them.
      const u32 holder = operands.diagonal_lane(input.first_mma_row(k_block) + input.row);
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i)
        acc.squares[i] += __shfl_sync(kAllLanes, operands.squares[i], holder);

      // Move the sums to the MMA rows of the next k-block, or back to MMA row 0 after the last.
      const u32 next = k_block + 1 < input.num_k_blocks ? k_block + 1 : 0;
      const u32 distance = input.first_mma_row(next) - input.first_mma_row(k_block);
      if constexpr (kIsTransposed<typename Op::Format>) {
        if (distance) move_transposed(tiles, input.first_mma_row(k_block), distance, acc);
      } else if (distance) {
#pragma unroll
        for (auto& c : acc.c) {
#pragma unroll
          for (int i = 0; i < 2; ++i)
            c[i] = __shfl_sync(kAllLanes, c[i], worker.lane - 4 * distance);
        }
      }
    } while (++k_block < end);
  }

  // Four lanes have two MMA rows each. A lone row may therefore move within its lane.
  __device__ void move_transposed(u32 tiles, u32 from, u32 distance, Accumulators& acc) const {
    const auto for_each_tile = [&](auto visit) {
      for_each_stage<Op>(tiles, [&](int first) {
#pragma unroll
        for (int t = 0; t < Op::Format::Stage::kTiles; ++t) visit(acc.c[first + t]);
      });
    };
    if (input.row_bits) {
      for_each_tile([&](MmaTile& c) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          c[i] = __shfl_sync(kAllLanes, c[i], worker.lane - distance / 2, 4);
      });
    } else if (from % 2) {
      for_each_tile([&](MmaTile& c) { c[0] = __shfl_sync(kAllLanes, c[1], from / 2, 4); });
    } else if (distance == 1) {
      for_each_tile([&](MmaTile& c) { c[1] = c[0]; });
    } else {
      for_each_tile([&](MmaTile& c) { c[0] = __shfl_sync(kAllLanes, c[0], from / 2, 4); });
    }
  }
};

}  // namespace mpk
