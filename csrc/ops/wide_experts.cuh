// WideExperts is either grouped GEMM of experts.cuh, for a wide step. With e = the row's i-th
// expert:
//
//     gate-up   output[row][i] = silu(input[row] * weight[e]^T) * (input[row] * up_weight[e]^T)
//     down      output[row][i] = its weight * input[row][i] * weight[e]^T, in fp32, for AddNorm
//
// The SMs take the tall blocks of all experts round-robin (see gemm/wide/shapes.cuh), and pass over
// those that no row chose. An item is one block, with up to 32 of the rows that chose its expert.
// Those are the GEMM's N. The loader gathers their activations into the scratch space by cp.async,
// in the layout of a box, and the stage's barrier covers them too. A task's argument is K.
#pragma once

#include "gemm/wide/formats.cuh"
#include "moe/routes.cuh"
#include "ops/experts.cuh"

namespace mpk {

template <class Op>
struct WideExperts : Body {
  using Format = typename Op::WideFormat;

  static constexpr u32 kItemChoices = 32;
  static constexpr u32 kStepK = kBoxRowBytes / Format::kWeightBytes;
  static constexpr u32 kSlotBytes = kItemChoices * kStepK * sizeof(Half);
  static constexpr u32 kSlots = kScratchBytes / kSlotBytes;  // Each holds a k-step's activations.

  // An item's `row` is its expert, and `split` counts its choices. Its `kv_blocks` list those.
  struct ListedChoice {
    int bits;

    static __device__ ListedChoice of(u32 row, u32 place) { return {int(row | place << 8)}; }
    __device__ u32 row() const { return bits & 0xff; }
    __device__ u32 place() const { return bits >> 8; }
  };

  static __device__ ListedChoice choice(const Role& role, u32 i) {
    return {role.current_item().kv_blocks[i]};
  }

  static __device__ bool is_gate_up(const Role& role) { return role.has(Op::up_weight); }
  static __device__ u32 outputs(const Role& role) { return Op::outputs(role.body()); }

  // The dispatcher's wait also lets the loader read the input and write the scratch space.

  static __device__ void dispatch(Dispatcher& dispatcher) {
    dispatcher.await_inputs();
    const u32 blocks = ceil_div(outputs(dispatcher), kBlockRows);
    const Tile tile = dispatcher.tile();
#pragma unroll 1
    for (u32 index = tile.part; index < Op::kExperts * blocks; index += tile.parts)
      enqueue_block(dispatcher, index / blocks, index % blocks * kBlockRows);
    dispatcher.end_items();
  }

  static __device__ void enqueue_block(Dispatcher& dispatcher, u32 expert, u32 first_output) {
    // Find the lane's rows that chose the expert, and their places in the list of all such rows.
    constexpr u32 kLaneRows = kRowLimit / 32;
    RouteEntry entries[kLaneRows];
#pragma unroll
    for (u32 i = 0; i < kLaneRows; ++i) {
      if (const u32 row = 32 * i + dispatcher.lane; row < dispatcher.rows())
        entries[i] = RouteEntry::load(dispatcher.operand<float>(Op::routes, row), expert);
    }
    u32 indices[kLaneRows];
    u32 count = 0;
#pragma unroll
    for (u32 i = 0; i < kLaneRows; ++i) {
      const u32 lanes = __ballot_sync(kAllLanes, entries[i].is_chosen());
      indices[i] = count + count_bits_below(lanes, dispatcher.lane);
      count += __popc(lanes);
    }

#pragma unroll 1
    for (u32 first = 0; first < count; first += kItemChoices) {
      int* list = dispatcher.acquire_entry().kv_blocks;
#pragma unroll
      for (u32 i = 0; i < kLaneRows; ++i) {
        if (entries[i].is_chosen() && indices[i] - first < kItemChoices)
          list[indices[i] - first] =
              ListedChoice::of(32 * i + dispatcher.lane, entries[i].place).bits;
      }
      __syncwarp();
      const u32 end = min(first_output + kBlockRows, outputs(dispatcher));
      const Item item{expert, min(count - first, kItemChoices), first_output, end};
      dispatcher.enqueue(item, list[dispatcher.lane]);
    }

    // Each active expert is counted once, for the statistics.
    if (count && first_output == 0 && is_gate_up(dispatcher) && dispatcher.lane == 0)
      atomicAdd(dispatcher.launch.claims + 1, 1);
  }

  static __device__ void feed(Feeder& feeder) { feeder.start_task_with_items(); }

  // The loader streams the items.

  static __device__ void gather(const Loader& loader, const Item& item, u32 k, char* slot) {
    const u32 end_k = loader.arguments().size;
    const u32 place_stride = is_gate_up(loader) ? 0 : end_k;
    const u32 piece = loader.lane % 8;
#pragma unroll 1
    for (u32 first = 0; first < item.split; first += 4) {
      const u32 i = first + loader.lane / 8;
      const ListedChoice own = choice(loader, min(i, item.split - 1));
      const Half* from = loader.operand(Op::input, own.row()) + own.place() * place_stride;
#pragma unroll
      for (u32 box = 0; box < kStepK / kInputBoxK; ++box) {
        const u32 column = k + box * kInputBoxK + 8 * piece;
        char* to = slot + (box * kItemChoices + i) * kBoxRowBytes + 16 * (piece ^ i % 8);
        ptx::cp_async_16_or_zeros(to, from + min(column, end_k - 8), column < end_k);
      }
    }
  }

  static __device__ void load_stage(Loader& loader, const Item& item, bool is_up, u32 k,
                                    char* slot) {
    loader.fill_stage([&](char* stage, ptx::Barrier& full) {
      if (!is_up) {
        gather(loader, item, k, slot);
        full.track_cp_async();
      }
      if constexpr (Format::kScalesStages) {
        const int id = is_up ? Op::up_scales : Op::scales;
        const BlockScales scales{loader.operand<float>(id, item.row),
                                 loader.stride(id, 1),
                                 loader.stride(id, 2),
                                 {outputs(loader), loader.arguments().size}};
        Format::copy_scales(scales, {item.begin, k}, /*is_deep=*/false, loader.lane, stage, full);
      }
      __syncwarp();
      if (ptx::elect_one()) {
        const TensorMap* map = loader.operand<TensorMap>(is_up ? Op::up_weight : Op::weight);
        const u32 run = item.begin >> Op::run_bits(loader.body());
        full.arrive_expect_tx(kBlockRows * kBoxRowBytes);
        ptx::tma_load_expert_box(stage, map, k * Format::kWeightBytes, run, item.row, full);
      }
    });
  }

  static __device__ void load(Loader& loader) {
    u32 step = 0;
    loader.for_each_item([&](const Item& item) {
#pragma unroll 1
      for (u32 k = 0; k < loader.arguments().size; k += kStepK, ++step) {
        if constexpr (kSlots < kStages) loader.await_release(kSlots);
        char* slot = loader.shared.scratch + step % kSlots * kSlotBytes;
#pragma unroll 1
        for (u32 matrix = 0; matrix <= is_gate_up(loader); ++matrix)
          load_stage(loader, item, matrix, k, slot);
      }
    });
  }

  // The workers run the rest. A lane has two outputs, eight apart, of eight choices.

  // These are for each matrix, and each of the lane's outputs.
  struct Coefficients {
    float scales[2][2] = {{1, 1}, {1, 1}};
    Half biases[2][2] = {};
  };

  static __device__ u32 output_of(const Worker& worker, const Item& item, u32 half) {
    return item.begin + 16 * worker.warp + worker.lane / 4 + 8 * half;
  }

  // This issues the loads and does not wait.
  static __device__ Coefficients fetch_coefficients(const Worker& worker, const Item& item) {
    Coefficients found;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const bool is_up = i / 2 && is_gate_up(worker);
      const u32 output = min(output_of(worker, item, i % 2), item.end - 1);
      if constexpr (Format::kScalesOutputs) {
        const int id = is_up ? Op::up_scales : Op::scales;
        found.scales[i / 2][i % 2] =
            ptx::load(worker.operand<float>(id, item.row) + output * worker.stride(id, 1));
      }
      if constexpr (Op::kHasBiases) {
        const int id = is_up ? Op::up_bias : Op::bias;
        found.biases[i / 2][i % 2] =
            ptx::load(worker.operand(id, item.row) + output * worker.stride(id, 1));
      }
    }
    return found;
  }

  // Lane i gets the weight of choice i in its row's sum.
  static __device__ float fetch_weight(const Worker& worker, const Item& item) {
    const u32 row = choice(worker, min(worker.lane, item.split - 1)).row();
    float weight = RouteEntry::load(worker.operand<float>(Op::routes, row), item.row).weight;
    if constexpr (Op::kHasFactors) {
      if (!is_gate_up(worker))
        weight *= ptx::widen(ptx::load(worker.operand(Op::factors, item.row)));
    }
    return weight;
  }

  static __device__ void run_item(Worker& worker, const Item& item, u32& step) {
    const Coefficients coefficients = fetch_coefficients(worker, item);
    const float weights = fetch_weight(worker, item);
    const bool is_gated = ptx::kept(is_gate_up(worker));
    float sums[2][kItemChoices / 2] = {};
#pragma unroll 1
    for (u32 left = ptx::kept(ceil_div(worker.arguments().size, kStepK)); left; --left, ++step) {
      const u64 input = ptx::describe_box(worker.shared.scratch + step % kSlots * kSlotBytes);
      worker.await_stage();
      ptx::fence_async_proxy();  // The gather wrote through the generic proxy.
      Format::template multiply<kItemChoices>(worker, input, sums[0]);
      worker.ring.advance();
      if (is_gated) {
        Format::template multiply<kItemChoices>(worker, input, sums[1]);
        worker.ring.advance();
      }
    }

#pragma unroll
    for (u32 i = 0; i < kItemChoices / 2; ++i) {
      const u32 nth = i / 4 * 8 + worker.lane % 4 * 2 + i % 2;
      const u32 half = i / 2 % 2;
      const float weight = __shfl_sync(kAllLanes, weights, nth) * Op::scale(worker.body());
      const auto product = [&](u32 matrix) {
        return fmaf(sums[matrix][i] * Format::kSumScale, coefficients.scales[matrix][half],
                    ptx::widen(coefficients.biases[matrix][half]));
      };
      const u32 output = output_of(worker, item, half);
      if (nth >= item.split || output >= item.end) continue;
      const ListedChoice own = choice(worker, nth);
      const u32 column = own.place() * outputs(worker) + output;
      if (is_gated) {
        const float y = Experts<Op>::gate_factor(product(0)) * Experts<Op>::up_factor(product(1));
        worker.write(worker.operand(Op::output, own.row()) + column, ptx::narrow(y));
      } else {
        ptx::store(worker.operand<float>(Op::output, own.row()) + column, weight * product(0));
      }
    }
    __syncwarp();
  }

  static __device__ void run(Worker& worker) {
    u32 step = 0;
    worker.await_inputs();
    worker.await_first_item();
    worker.for_each_item([&](const Item& item) { run_item(worker, item, step); });
  }
};

}  // namespace mpk
