// This file says where an expert's weights and scales lie in global memory.
#pragma once

#include "gemm/stage.cuh"
#include "runtime/role.cuh"

namespace mpk {

template <class Op>
struct ExpertWeights {
  using Stage = WeightStage<typename Op::Format>;

  // The operand is viewed as [expert][run][weight row in the run][K]. An engine may interleave its
  // gate and up weights by runs, and any such order is then only a matter of strides.
  static __device__ const char* address(const Role& role, bool is_up, u32 expert, u32 weight_row) {
    const int id = is_up ? Op::up_weight : Op::weight;
    const u32 run_bits = Op::run_bits(role.body());
    const u64 offset = expert * role.stride(id, 0) + (weight_row >> run_bits) * role.stride(id, 1) +
                       (weight_row & ((1 << run_bits) - 1)) * role.stride(id, 2);
    return role.operand<char>(id) + Stage::bytes_of(offset);
  }

  // These are the weight rows from `first_output` until run_end().
  static __device__ WeightRows run_from(const Role& role, bool is_up, u32 expert,
                                        u32 first_output) {
    WeightRows rows{address(role, is_up, expert, first_output), first_output,
                    Stage::bytes_of(u32(role.stride(Op::weight, 2)))};
    if constexpr (Op::scales != kAbsent) {
      rows.scales = role.operand<float>(is_up ? Op::up_scales : Op::scales, expert);
      rows.scale_strides[0] = role.stride(Op::scales, 1);
      rows.scale_strides[1] = role.stride(Op::scales, 2);
    }
    return rows;
  }

  // The weight rows from `output` on are evenly spaced until this one. Scales rule interleaving
  // out, so a stage of several MMA tiles is never cut.
  static __device__ u32 run_end(const Role& role, u32 output) {
    if constexpr (Op::scales != kAbsent) return kNone;
    return (output | ((1 << Op::run_bits(role.body())) - 1)) + 1;
  }
};

}  // namespace mpk
