// These are bfloat16 weights that are packed into 12 bits. vllm_mpk/ir/packed.py packs them.
//
// A lane rebuilds the very registers that it would have read from plain weights, and multiplies
// them in the same way. So the results have the same bits. Each half of a plane's word holds:
//
//     s  x  x  x  x  e  e  e  e  m  m  m  m  m  m  m       e counts from the output's base
//
// The bits x of a vector's three words make its fourth pair. A patch then corrects each rare weight
// whose exponent is out of reach. A stage with too many of those is read from the original tensor.
#pragma once

#include "gemm/tiled.cuh"

namespace mpk {

struct PackedHeader {
  static constexpr int kPatches = 14;
  static constexpr u32 kUnpacked = 0xff;  // The bases of a stage that is not packed are this.

  unsigned char bases[MMA_N];
  // Bits 0-3 name a pair, bits 4-8 its lane, and bit 16 + w its warp. The bits x are flipped in it.
  u32 patches[kPatches];
};

struct PackedStage : TiledStage<1, sizeof(PackedHeader), MMA_N * WARP_K * 12 / 8> {
  struct Source {
    WeightTiles tiles;
    WeightRows original;
  };

  template <class Op>
  static __device__ Source find(const Role& role, bool is_up) {
    const int original = is_up ? Op::up_original : Op::original;
    const u32 row_bytes = role.stride(original, 0) * sizeof(Half);
    return {WeightTiles::of<Op>(role, is_up), {role.operand<char>(original), 0, row_bytes}};
  }

  // After the copy, the stage says where each of its weight rows starts in the original.
  static __device__ const Half** originals_in(const char* stage) {
    return reinterpret_cast<const Half**>(const_cast<char*>(stage) + kPitch);
  }

  template <class Producer>
  static __device__ void load(Producer& producer, const Source& source, Corner first, Corner end) {
    const WeightRows& original = source.original;
    const u32 n = producer.lane % MMA_N;
    TiledStage::load(producer, source.tiles, first, end, [&](char* stage, auto&, u32 output) {
      const u32 row = min(output + n, end.output - 1) - original.first_output;
      const char* start = original.first_row + u64{row} * original.row_bytes;
      originals_in(stage)[n] = reinterpret_cast<const Half*>(start) + first.k;
    });
  }
};

// These are a lane's weights in one stage.
template <class Op>
struct PackedFragments : RowFragments<Op, Plain> {
  static constexpr u32 kSpare = 0x78007800;  // These are the bits x.
  static constexpr int kPairs = 4 * kVectors;

  __device__ PackedFragments(const char* stage, const Worker& worker, u32 vectors) {
    const auto& header = *reinterpret_cast<const PackedHeader*>(stage);
    const u32 base = header.bases[worker.lane / 4];
    const u32 patch = header.patches[min(worker.lane, PackedHeader::kPatches - 1)];
    u32 pairs[kPairs];
    unpack(PackedStage::unit_in(stage, 0, worker.warp), worker.lane, base, pairs);

    // One vote finds the warps that have more to do, which are about one in twenty.
    const bool is_own = worker.lane < PackedHeader::kPatches && (patch >> 16 >> worker.warp & 1);
    const bool is_unpacked = base == PackedHeader::kUnpacked;
    if (const u32 lanes = __ballot_sync(kAllLanes, is_own || is_unpacked)) {
      if (__any_sync(kAllLanes, is_unpacked))
        read_original(stage, worker, vectors, pairs);
      else
        apply_patches(patch, lanes, worker.lane, pairs);
    }

#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const u32* own = pairs + 4 * v;
      if (Op::kWholeKBlocks || v < vectors) this->stored[0][v] = {own[0], own[1], own[2], own[3]};
    }
    this->read_bits = pairs[3];  // It depends on every plane, and the vote on the header.
  }

 private:
  static __device__ void unpack(const char* unit, u32 lane, u32 base, u32 (&pairs)[kPairs]) {
    uint4 planes[3];
#pragma unroll
    for (int i = 0; i < 3; ++i) planes[i] = reinterpret_cast<const uint4*>(unit)[32 * i + lane];
    const u32 bases = base * 0x00800080;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      u32 fourth = 0;
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        const u32 word = word_of(planes[i], v);
        const int turn = 12 - 4 * i;
        const u32 turned = __funnelshift_l(word, word, 32 - turn);
        fourth = ptx::and_or(turned, kSpare >> turn | kSpare << (32 - turn), fourth);
        pairs[4 * v + i] = (word & ~kSpare) + bases;
      }
      pairs[4 * v + 3] = fourth + bases;
    }
  }

  // These lanes hold the warp's patches.
  static __device__ void apply_patches(u32 own_patch, u32 lanes, u32 lane, u32 (&pairs)[kPairs]) {
#pragma unroll 1
    do {
      const u32 patch = __shfl_sync(kAllLanes, own_patch, __ffs(lanes) - 1);
      const u32 pair = patch % (32 * kPairs) - lane * kPairs;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) pairs[i] = ptx::flip_if(pair == i, pairs[i], patch & kSpare);
    } while (lanes &= lanes - 1);
  }

  static __device__ void read_original(const char* stage, const Worker& worker, u32 vectors,
                                       u32 (&pairs)[kPairs]) {
    const Half* row = PackedStage::originals_in(stage)[worker.lane / 4];
    const uint4* from = reinterpret_cast<const uint4*>(row + first_k_of(worker));
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      uint4 vector{};
      if (Op::kWholeKBlocks || v < vectors) vector = ptx::load(from + 4 * v);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[4 * v + i] = word_of(vector, i);
    }
  }
};

struct Packed : WeightFormat {
  using Stage = PackedStage;
  template <class Op>
  using BFragments = PackedFragments<Op>;

  static constexpr bool kStacksOperands = true;
};

}  // namespace mpk
