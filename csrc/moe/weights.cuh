// This file says where an expert's weights and scales lie in global memory.
#pragma once

#include "gemm/packed.cuh"
#include "runtime/role.cuh"

namespace mpk {

// This operand is viewed as [expert][run][weight row in the run][K]. An engine may interleave its
// gate and up weights by runs, and any such order is then only a matter of strides.
template <class Op, class Stage, int kOperand, int kUpOperand>
struct ExpertRows {
  static __device__ const char* address(const Role& role, bool is_up, u32 expert, u32 weight_row) {
    const int id = is_up ? kUpOperand : kOperand;
    const u32 run_bits = Op::run_bits(role.body());
    const u64 offset = expert * role.stride(id, 0) + (weight_row >> run_bits) * role.stride(id, 1) +
                       (weight_row & ((1 << run_bits) - 1)) * role.stride(id, 2);
    return role.operand<char>(id) + Stage::bytes_of(offset);
  }

  static __device__ u32 row_bytes(const Role& role) {
    return ceil_div(Stage::bytes_of(role.arguments().size), 16) * 16;
  }

  // These are the weight rows from `first_output` until run_end().
  static __device__ WeightRows run_from(const Role& role, bool is_up, u32 expert,
                                        u32 first_output) {
    WeightRows rows{address(role, is_up, expert, first_output), first_output,
                    Stage::bytes_of(u32(role.stride(kOperand, 2)))};
    if constexpr (Stage::kTiles > 1) {
      rows.scales = role.operand<float>(is_up ? Op::up_scales : Op::scales, expert);
      rows.scale_strides[0] = role.stride(Op::scales, 1);
      rows.scale_strides[1] = role.stride(Op::scales, 2);
    }
    return rows;
  }

  // The weight rows from `output` on are evenly spaced until this one. Scales rule interleaving
  // out, so a stage of several MMA tiles is never cut.
  static __device__ u32 run_end(const Role& role, u32 output) {
    if constexpr (Stage::kTiles > 1) return kNone;
    return (output | ((1 << Op::run_bits(role.body())) - 1)) + 1;
  }
};

// Our own copy is [expert][MMA tile][bytes], and is never interleaved. For the expert prefetch, an
// eighth of a tile stands for each of its weight rows.
template <class Op, class Stage = typename Op::Format::Stage>
struct ExpertWeights {
  static __device__ const char* address(const Role& role, bool is_up, u32 expert, u32 weight_row) {
    const WeightTiles tiles = WeightTiles::of_expert<Op>(role, is_up, expert);
    return tiles.first_tile + u64{weight_row / MMA_N} * tiles.tile_bytes +
           weight_row % MMA_N * row_bytes(role);
  }

  static __device__ u32 row_bytes(const Role& role) {
    return u32(role.stride(Op::weight, 1)) / (MMA_N * 16) * 16;
  }

  static __device__ WeightTiles run_from(const Role& role, bool is_up, u32 expert, u32) {
    return WeightTiles::of_expert<Op>(role, is_up, expert);
  }

  static __device__ u32 run_end(const Role&, u32) { return kNone; }
};

template <class Op, class Format>
struct ExpertWeights<Op, RowStage<Format>>
    : ExpertRows<Op, RowStage<Format>, Op::weight, Op::up_weight> {};

// The original of packed weights may be interleaved.
template <class Op>
struct ExpertWeights<Op, PackedStage> : ExpertWeights<Op, PackedStage::TiledStage> {
  using Original = ExpertRows<Op, RowStage<Plain>, Op::original, Op::up_original>;

  static __device__ PackedStage::Source run_from(const Role& role, bool is_up, u32 expert,
                                                 u32 first_output) {
    return {WeightTiles::of_expert<Op>(role, is_up, expert),
            Original::run_from(role, is_up, expert, first_output)};
  }

  static __device__ u32 run_end(const Role& role, u32 output) {
    return Original::run_end(role, output);
  }
};

}  // namespace mpk
