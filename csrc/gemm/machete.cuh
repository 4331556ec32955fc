// This reads W4A16 in place, in the layout of vLLM's Machete. vllm_mpk/ir/int4.py describes that.
//
// Its codes are cut into slabs of 64 inputs, in which each 16 outputs take 512 bytes. A word is an
// A fragment of wgmma, which is also the B fragments of two MMA tiles. A stage has 32 outputs:
//
//     slab 0       | outputs 0-15 | outputs 16-31 |      by TMA, a copy for each slab
//        ...
//     slab 15      | outputs 0-15 | outputs 16-31 |
//     scales       | 32 outputs of group 0 | of group 1 | ... |      by cp.async
//     any zeros    | 32 outputs of group 0 | of group 1 | ... |
#pragma once

#include "gemm/int4.cuh"

namespace mpk {

template <int kGroup, int kSides>
struct MacheteStage {
  static constexpr int kTiles = 4;
  static constexpr int kOutputs = kTiles * MMA_N;
  static constexpr int kSlabK = 64;
  static constexpr int kSlabs = BLOCK_K / kSlabK;
  static constexpr int kOutputBytes = kSlabK / 2;  // A slab has this much of each output.
  static constexpr int kPitch = kOutputs * kOutputBytes;
  static constexpr int kGroups = BLOCK_K / kGroup;
  static constexpr int kGroupBytes = kOutputs * sizeof(Half);

  static constexpr int side_offset(int side) {
    return kSlabs * kPitch + side * kGroups * kGroupBytes;
  }

  struct Source {
    const char* codes;
    const Half* sides[kSides];
    u32 slab_bytes;
    u32 group_stride;  // It is 0 if a whole row has one scale.
  };

  template <class Op>
  static __device__ Source find(const Role& role, bool is_up) {
    const int weight = is_up ? Op::up_weight : Op::weight;
    const int scales = is_up ? Op::up_scales : Op::scales;
    Source source{role.operand<char>(weight),
                  {role.operand(scales)},
                  u32(role.stride(weight, 1)),
                  u32(role.stride(scales, 1))};
    if constexpr (kSides > 1) source.sides[1] = role.operand(is_up ? Op::up_zeros : Op::zeros);
    return source;
  }

  // This fills the stages of outputs [first.output, end.output), for the k-block from first.k on.
  template <class Producer>
  static __device__ void load(Producer& producer, const Source& source, Corner first, Corner end) {
    static_assert(side_offset(kSides) <= kStageBytes);
    const u32 slabs = min((end.k - first.k) / kSlabK, kSlabs);
    const char* slab = source.codes + u64{first.k / kSlabK} * source.slab_bytes;
#pragma unroll 1
    do {
      const u32 bytes = end.output - first.output > kOutputs / 2 ? kPitch : kPitch / 2;
      const Ranges ranges{slab + first.output * kOutputBytes, source.slab_bytes, slabs, bytes};
      stream_stage<kTiles, kSlabs, kPitch>(producer, ranges, [&](char* stage, ptx::Barrier& full) {
        copy_sides(producer.lane, source, first, end, stage);
        full.track_cp_async();
      });
      first.output += kOutputs;
    } while (first.output < end.output);
  }

 private:
  // A lane copies an MMA tile's scales of one group in eight. A lane with none repeats the last.
  static __device__ void copy_sides(u32 lane, const Source& source, Corner first, Corner end,
                                    char* stage) {
    const u32 to = ptx::cp_async_destination(stage + side_offset(0) + 16 * lane, lane);
    const u32 output = min(first.output + lane % kTiles * MMA_N, (end.output - 1) / MMA_N * MMA_N);
#pragma unroll
    for (int i = 0; i < kGroups; i += 8) {
      const u32 group = min(first.k / kGroup + i + lane / kTiles, (end.k - 1) / kGroup);
#pragma unroll
      for (int side = 0; side < kSides; ++side)
        ptx::cp_async_16(to + (side * kGroups + i) * kGroupBytes,
                         source.sides[side] + (group * source.group_stride + output));
    }
  }
};

template <int kGroup, bool kHasZeros>
struct Machete : Int4Format<kGroup, kHasZeros ? Zeros::kScaled : Zeros::kNone> {
  using Sides = typename Machete::Int4Format::Sides;
  using Stage = MacheteStage<kGroup, 1 + kHasZeros>;

  static constexpr bool kHasMmaOrder = true;

  // A warp has two slabs. The lane's codes are [slab][pair of MMA tiles].
  static __device__ uint4 codes_in(const char* stage, const Worker& worker, int i) {
    const uint4* own = reinterpret_cast<const uint4*>(stage) + (4 * 32 * worker.warp + worker.lane);
    return own[32 * i];
  }

  static __device__ Sides sides_in(const char* stage, const Worker& worker, int tile) {
    constexpr int kWarpGroups = WARP_K / kGroup;
    Sides sides;
#pragma unroll
    for (int g = 0; g < kWarpGroups; ++g) {
      const char* group = stage + (worker.warp * kWarpGroups + g) * Stage::kGroupBytes;
#pragma unroll
      for (int side = 0; side <= kHasZeros; ++side) {
        const u32* pairs = reinterpret_cast<const u32*>(group + Stage::side_offset(side));
        sides.pairs[g][side] = pairs[4 * tile + output_in_tile<Machete>(worker.lane, 0) / 2];
      }
    }
    return sides;
  }

  // A byte has a code of an even tile, below the code of the next tile for the same input. That
  // tile takes the whole byte, which saves a shift, and then has the even tile's sum to take off.
  static __device__ uint4 widen(const uint4 (&codes)[4], int tile, int v) {
    const uint4 words = codes[v / 2 * 2 + tile / 2];
    const auto operand = [&](int word, int byte) {
      const u32 all = word_of(words, v % 2 * 2 + word);
      const u32 bytes = byte ? __byte_perm(all, 0, 0x4341) : all & 0x00ff00ff;
      return tile % 2 ? bytes : bytes & kLowNibbles;
    };
    return {operand(0, 0), operand(0, 1), operand(1, 0), operand(1, 1)};
  }

  template <class Chain>
  static __device__ float products(Chain chain, int t) {
    const float even = chain(0, 0) + chain(0, 1);
    return t ? (chain(1, 0) + chain(1, 1) - even) * (1.f / 16) : even;
  }
};

}  // namespace mpk
