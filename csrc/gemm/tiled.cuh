// These are the ring stages of the weights that we copy, whose layout vllm_mpk/ir/tiled.py makes.
//
// One TMA copy brings a k-block of an MMA tile, with its scales. Each worker warp has a unit of it:
//
//     MMA tile 0          | header | unit of warp 0 | unit of warp 1 | ... | unit of warp 7 |
//        ...
//     MMA tile kTiles-1   | header | unit of warp 0 | unit of warp 1 | ... | unit of warp 7 |
//
// A unit is in the order of the lanes, so it needs no padding. Units past K are not copied.
#pragma once

#include "gemm/stage.cuh"

namespace mpk {

// The loader sees a matrix's MMA tiles as this.
struct WeightTiles {
  const char* first_tile;
  u32 tile_bytes;

  template <class Op>
  static __device__ WeightTiles of(const Role& role, bool is_up) {
    const int weight = is_up ? Op::up_weight : Op::weight;
    return {role.operand<char>(weight), u32(role.stride(weight, 0))};
  }

  template <class Op>
  static __device__ WeightTiles of_expert(const Role& role, bool is_up, u32 expert) {
    const int weight = is_up ? Op::up_weight : Op::weight;
    return {role.operand<char>(weight, expert), u32(role.stride(weight, 1))};
  }
};

template <int kStageTiles, int kHeaderBytes, int kUnitBytes>
struct TiledStage {
  using Source = WeightTiles;

  static constexpr int kTiles = kStageTiles;
  static constexpr int kPitch = kHeaderBytes + kWorkerWarps * kUnitBytes;
  static_assert(kHeaderBytes % 16 == 0 && kUnitBytes % 16 == 0);

  template <class Op>
  static __device__ Source find(const Role& role, bool is_up) {
    return Source::of<Op>(role, is_up);
  }

  static __device__ const char* header_in(const char* stage, int tile) {
    return stage + tile * kPitch;
  }

  static __device__ const char* unit_in(const char* stage, int tile, u32 warp) {
    return header_in(stage, tile) + kHeaderBytes + warp * kUnitBytes;
  }

  // This fills the stages of outputs [first.output, end.output), for the k-block from first.k on.
  template <class Producer>
  static __device__ void load(Producer& producer, const WeightTiles& tiles, Corner first,
                              Corner end) {
    load(producer, tiles, first, end, [](char*, ptx::Barrier&, u32) {});
  }

  // The loader calls `add_extras(stage, full, its first output)` for each stage.
  template <class Producer, class AddExtras>
  static __device__ void load(Producer& producer, const WeightTiles& tiles, Corner first,
                              Corner end, AddExtras add_extras) {
    static_assert(kTiles * kPitch <= kStageBytes);
    const u32 units = min(ceil_div(end.k - first.k, WARP_K), kWorkerWarps);
    const char* from = tiles.first_tile + u64{first.output / MMA_N} * tiles.tile_bytes +
                       first.k / BLOCK_K * kPitch;
#pragma unroll 1
    do {
      const u32 count = kTiles > 1 ? min(ceil_div(end.output - first.output, MMA_N), kTiles) : 1;
      const Ranges ranges{from, tiles.tile_bytes, count, kHeaderBytes + units * kUnitBytes};
      stream_stage<kTiles, kTiles, kPitch>(producer, ranges, [&](char* stage, ptx::Barrier& full) {
        add_extras(stage, full, first.output);
      });
      from += kTiles * tiles.tile_bytes;
      first.output += kTiles * MMA_N;
    } while (first.output < end.output);
  }
};

// A 4-bit unit starts with a word for each lane and vector.
constexpr int kUnitCodeBytes = MMA_N * WARP_K / 2;

__device__ inline u32 word_of(uint4 words, int nth) {
  const u32 each[] = {words.x, words.y, words.z, words.w};
  return each[nth];
}

}  // namespace mpk
