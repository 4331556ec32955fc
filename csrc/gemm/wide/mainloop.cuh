// This is the wide GEMM's main loop, on each of the warps that take part. shapes.cuh shows the
// tiling. The operands `input`, `weight` and `up_weight` are bound as tensor maps.
#pragma once

#include "gemm/wide/formats.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct WideGemm {
  using Format = typename Op::WideFormat;
  using Tile = WideTile<Op>;

  // These are a lane's sums for each matrix, in the layout of ptx::wgmma.
  using Sums = float[2][kRowLimit / 2];

  static __device__ bool is_gated(const Role& role) { return role.has(Op::up_weight); }

  // The dispatcher is several tasks ahead, so TMA has the maps before the first copy needs them.
  static __device__ void dispatch(Dispatcher& dispatcher) {
    if (ptx::elect_one()) {
      ptx::prefetch_tensor_map(dispatcher.operand<TensorMap>(Op::input));
      ptx::prefetch_tensor_map(dispatcher.operand<TensorMap>(Op::weight));
      if (is_gated(dispatcher))
        ptx::prefetch_tensor_map(dispatcher.operand<TensorMap>(Op::up_weight));
    }
  }

  // The loader streams the weights.
  static __device__ void load(Loader& loader) {
    const Tile tile(loader);
    const u32 matrices = 1 + is_gated(loader);
#pragma unroll 1
    for (u32 k = tile.first_k; k < tile.end_k; k += tile.step_k()) {
#pragma unroll 1
      for (u32 matrix = 0; matrix < matrices; ++matrix) load_stage(loader, tile, matrix, k);
    }
  }

  // The scheduler streams the activations, as soon as it has seen them written.
  static __device__ void feed(Feeder& feeder) {
    const Tile tile(feeder);
    const TensorMap* map = feeder.operand<TensorMap>(Op::input);
    const u32 padded_rows = ceil_div(feeder.rows(), kInputBoxRows) * kInputBoxRows;
    InputSlots slots(padded_rows, tile.step_k());

    // Other tasks used the scratch space, and wrote the activations, through the generic proxy.
    ptx::fence_async_proxy();
    feeder.start_task();
    ptx::fence_async_proxy_global();
#pragma unroll 1
    for (u32 k = tile.first_k, step = 0; k < tile.end_k; k += tile.step_k(), ++step) {
      if (step >= slots.count) feeder.await_release(slots.count);
      char* to = slots.next(feeder.shared);
      feeder.fill(slots.bytes, [&](ptx::Barrier& full) {
#pragma unroll 1
        for (u32 box_k = k; box_k < k + tile.step_k(); box_k += kInputBoxK) {
#pragma unroll 1
          for (u32 row = 0; row < padded_rows; row += kInputBoxRows) {
            ptx::tma_load_box(to, map, box_k * sizeof(Half), row, full);
            to += kInputBoxRows * kBoxRowBytes;
          }
        }
      });
    }
  }

  // The workers multiply, by the narrowest wgmma that holds the batch. The sums of its padding, and
  // those of weight rows past the block, come from stale memory and are never used.
  template <u32 kN = kInputBoxRows>
  static __device__ void multiply(Worker& worker, const Tile& tile, Sums& sums) {
    if constexpr (kN < kRowLimit) {
      if (worker.rows() > kN) return multiply<kN + kInputBoxRows>(worker, tile, sums);
    }
    InputSlots slots(kN, tile.step_k());
    const u32 own_offset = tile.is_deep() ? worker.warp / 4 * slots.bytes / 2 : 0;
    const bool has_up = ptx::kept(is_gated(worker));
#pragma unroll 1
    for (u32 steps = ptx::kept(ceil_div(tile.end_k - tile.first_k, tile.step_k())); steps;
         --steps) {
      const u64 input = ptx::describe_box(slots.next(worker.shared) + own_offset);
      worker.await_fed_inputs();
      Format::template multiply<kN>(worker, input, sums[0]);
      worker.ring.advance();
      if (has_up) {
        Format::template multiply<kN>(worker, input, sums[1]);
        worker.ring.advance();
      }
      worker.release_fed_inputs();
    }
  }

 private:
  static __device__ const TensorMap* weights_of(const Role& role, bool is_up) {
    return role.operand<TensorMap>(is_up ? Op::up_weight : Op::weight);
  }

  static __device__ void load_stage(Loader& loader, const Tile& tile, bool is_up, u32 k) {
    const TensorMap* map = weights_of(loader, is_up);
    const u32 x = k * Format::kWeightBytes;
    loader.fill_stage([&](char* stage, ptx::Barrier& full) {
      if constexpr (Format::kScalesStages) {
        const int id = is_up ? Op::up_scales : Op::scales;
        const BlockScales scales{loader.operand<float>(id),
                                 loader.stride(id, 0),
                                 loader.stride(id, 1),
                                 {u32(Op::outputs(loader.body())), tile.end_k}};
        Format::copy_scales(scales, {tile.first_output, k}, tile.is_deep(), loader.lane, stage,
                            full);
      }
      __syncwarp();
      if (ptx::elect_one()) {
        full.arrive_expect_tx(tile.block_rows * kBoxRowBytes << tile.is_deep());
        ptx::tma_load_box_evict_first(stage, map, x, tile.first_output, full);
        if (tile.is_deep())
          ptx::tma_load_box_evict_first(stage + kHalfStageBytes, map, x + kBoxRowBytes,
                                        tile.first_output, full);
      }
    });
  }
};

}  // namespace mpk
