// This file says where an expert's weight rows lie, in global memory and in a ring stage.
//
// The loader can issue only about 15 TMA copies a microsecond, which is too few if K is small. So
// if a stage's eight weight rows are contiguous in memory, it is packed: two copies of four weight
// rows fill it. The MMA's columns alternate between the two, whose padding avoids bank conflicts.
//
//     weight row    | 0 | 1 | 2 | 3 | padding | 4 | 5 | 6 | 7 |
//     MMA column      0   2   4   6             1   3   5   7
//
// Otherwise each weight row has its own copy, kWeightPitch after the last, as in Linear.
#pragma once

#include "gemm/shapes.cuh"
#include "runtime/role.cuh"

namespace mpk {

template <class Op>
struct ExpertWeights {
  // The operand is viewed as [expert][run][weight row in the run][K]. An engine may interleave its
  // gate and up weights by runs, and any such order is then only a matter of strides.
  static __device__ const Half* address(const Role& role, int id, u32 expert, u32 weight_row) {
    const u32 run_bits = Op::run_bits(role.body());
    return role.operand(id, expert) + (weight_row >> run_bits) * role.stride(id, 1) +
           (weight_row & ((1 << run_bits) - 1)) * role.stride(id, 2);
  }

  static __device__ bool is_packed(const Role& role) {
    const u32 k = role.arguments().size;
    return k <= BLOCK_K && role.stride(Op::weight, 2) == k;
  }

  // The weight row of this MMA column starts at this byte of a stage.
  static __device__ u32 offset_in_stage(const Role& role, u32 mma_column) {
    const u32 bytes = role.arguments().size * sizeof(Half);
    return is_packed(role) ? mma_column % 2 * (4 * bytes + kWeightPadding) + mma_column / 2 * bytes
                           : mma_column * kWeightPitch;
  }

  // The sums of the n-block's weight row `lane` are at this n of the accumulators.
  static __device__ u32 n_of_lane(const Role& role) {
    const u32 lane = role.lane;
    return is_packed(role) ? lane / 8 * 8 + lane % 4 * 2 + lane % 8 / 4 : lane;
  }
};

}  // namespace mpk
