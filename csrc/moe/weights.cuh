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

  // A stage's weight rows are evenly spaced. One MMA tile lies within a run, and a format with more
  // tiles to a stage has scales, which rule interleaving out.
  static __device__ StageSource source(const Role& role, bool is_up, u32 expert, Corner first,
                                       Corner end) {
    StageSource source{address(role, is_up, expert, first.output),
                       static_cast<u32>(role.stride(Op::weight, 2))};
    if constexpr (Op::scales != kAbsent) {
      source.scales = role.operand<float>(is_up ? Op::up_scales : Op::scales, expert);
      source.scale_strides[0] = role.stride(Op::scales, 1);
      source.scale_strides[1] = role.stride(Op::scales, 2);
    }
    source.first = first;
    source.last = Stage::last_from(first, end);
    return source;
  }
};

}  // namespace mpk
