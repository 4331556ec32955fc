// This is the GEMM's main loop for the choices of an item, which Experts runs.
#pragma once

#include "gemm/m_blocks.cuh"
#include "moe/fragments.cuh"

namespace mpk {

template <class Op>
struct ItemGemm {
  using Stage = typename Op::Format::Stage;

  // With one m-block, there are registers to fetch ahead.
  static constexpr bool kFetchesAhead =
      kRowLimit <= BLOCK_M && (kMovesRegisters || kDoubleBuffered);

  Worker& worker;
  ChoiceFragments<Op> input{{worker}};
  MmaOperands<Op> operands{};
  bool has_operands = false;  // Those of a lone row serve every k-block and item.

  // A list needs a second m-block only if it has a single expert.
  static __device__ u32 padded_m(const Item& item) {
    return kRowLimit > BLOCK_M && item.num_choices > BLOCK_M ? kMaxRows : BLOCK_M;
  }

  __device__ void begin(const Item& item) {
    input.num_choices = item.num_choices;
    if (kFetchesAhead && !has_operands) {
      input.clear();
      input.fetch(0, 0);
    }
  }

  __device__ void multiply(const Item& item, const NBlock& n_block, Accumulators& acc,
                           Accumulators& other_acc) {
    if (padded_m(item) > BLOCK_M) begin_turns(worker);
#pragma unroll 1
    for (u32 k_block = 0; k_block < input.num_k_blocks; ++k_block) {
      const auto first_stage = worker.ring;
#pragma unroll 1
      for (u32 first_m = 0; first_m < padded_m(item); first_m += BLOCK_M) {
        if (!has_operands) make_operands(k_block, first_m);

        // Add their squares, from the lane that holds them.
        const u32 holder = operands.diagonal_lane(input.is_lone ? k_block : worker.lane / 4);
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i)
          acc.squares[i] += __shfl_sync(kAllLanes, operands.squares[i], holder);

        // Multiply by the weights. Each m-block starts from the same stage.
        if (kRereadsStages<Op>) worker.ring = first_stage;
        const bool is_last_m_block = first_m + BLOCK_M == padded_m(item);
        multiply_k_block(item, n_block, input.vectors_in(k_block), is_last_m_block, acc);
        if (input.is_lone) broadcast(k_block, acc);
        if (padded_m(item) > BLOCK_M) take_turns(worker, acc, other_acc);
      }
    }
    if (padded_m(item) > BLOCK_M) end_turns(worker, other_acc);
  }

 private:
  __device__ void make_operands(u32 k_block, u32 first_m) {
    if (!kFetchesAhead) {
      input.clear();
      input.fetch(k_block, first_m);
    }
    input.await(k_block, first_m);
    operands = MmaOperands<Op>(input, /*needs_squares=*/true);
    has_operands = input.is_lone;
    if (kFetchesAhead && !has_operands && k_block + 1 < input.num_k_blocks)
      input.fetch(k_block + 1, 0);
  }

  __device__ void multiply_k_block(const Item& item, const NBlock& n_block, u32 vectors,
                                   bool is_last_m_block, Accumulators& acc) {
    const u32 tiles = n_block.tile_mask();
    u32 starts = item.expert_starts;
#pragma unroll 1
    do {
      // The next expert has choices [first, first + count).
      const u32 first = __ffs(starts) - 1;
      starts &= starts - 1;
      const u32 count = (starts ? __ffs(starts) - 1 : kMaxRows) - first;
      for_each_stage<Op>(tiles, [&](int t) {
        // Multiply all choices by this expert's stage.
        MmaTile c[Stage::kTiles];
        memcpy(c, acc.c + t, sizeof(c));
        multiply_stage(worker, tiles >> t, vectors, operands, is_last_m_block, c);

        // Keep the sums of its own choices. Multiplying the others by zero would not do, since
        // another row's expert may hold NaN.
#pragma unroll
        for (int i = 0; i < 2 * kLaneRows; ++i) {
          const u32 m = kIsTransposed<typename Op::Format> ? worker.lane % 4 * 2 + i
                                                           : worker.lane / 4 + i / 2 * 8;
          if (m - first >= count) continue;
#pragma unroll
          for (int j = 0; j < Stage::kTiles; ++j) acc.c[t + j][i] = c[j][i];
        }
      });
    } while (starts);
  }

  // Only MMA row m has true sums. Every MMA row gets those, so the next k-block adds to them.
  __device__ void broadcast(u32 m, Accumulators& acc) const {
#pragma unroll
    for (MmaTile& c : acc.c) {
      if constexpr (kIsTransposed<typename Op::Format>) {
        c[0] = c[1] = __shfl_sync(kAllLanes, m % 2 ? c[1] : c[0], m / 2, 4);
      } else {
        c[0] = __shfl_sync(kAllLanes, c[0], 4 * m + worker.lane % 4);
        c[1] = __shfl_sync(kAllLanes, c[1], 4 * m + worker.lane % 4);
      }
    }
  }
};

}  // namespace mpk
