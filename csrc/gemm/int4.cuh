// W4A16: a weight is (code - zero) * scale. The twins are in vllm_mpk/ir/int4.py.
//
// One instruction puts two codes into the mantissas of two 16-bit numbers, which gives
// kCodeOffset + code. Those go into the MMAs as they are. The rest is done to each group's fp32
// sum:
//
//     sum of x * weight = scale * (sum of x * (kCodeOffset + code) - (kCodeOffset + zero) * sum of
//     x)
//
// So no weight is ever rounded. Machete's layout (machete.cuh) and our own share this arithmetic.
#pragma once

#include "gemm/tiled.cuh"

namespace mpk {

constexpr float kCodeOffset = kFloat16 ? 64 : 128;

// The result holds nibbles `nth` and `nth + 4` of the word. In a float16 they go four bits up,
// since a larger offset would cost the sums more of their precision.
__device__ inline u32 widen_codes(u32 word, int nth) {
  if constexpr (kFloat16)
    return ptx::and_or(nth ? word >> 4 * (nth - 1) : word << 4, 0x00f000f0, 0x54005400);
  return ptx::and_or(word >> 4 * nth, 0x000f000f, 0x43004300);
}

enum class Zeros {
  kNone,    // Every zero is 8.
  kCodes,   // Each group has its zero, as a 16-bit number.
  kScaled,  // Each group has -zero * scale.
};

// These are a lane's weights in one stage. The Format says where they lie:
//
//     codes_in(stage, worker, i)               the i-th 16 bytes of the lane's codes
//     sides_in(stage, worker, tile)            the Int4Sides of the lane's two columns of the tile
//     widen(codes, tile, v)                    the B operands of vector v's two MMAs
template <class Op>
struct Int4Fragments {
  using Format = typename Op::Format;
  static constexpr int kGroups = Format::kSummedGroups;
  static constexpr int kChains = 1 + Format::kStacksOperands;  // Each group has so many.
  static constexpr int kAtOnce = Format::kReadsLate ? 1 : 2;   // It multiplies so many tiles.

  const char* stage;
  const Worker& worker;
  uint4 codes[4];
  typename Format::Sides sides[4];
  u32 read_bits = 0;

  __device__ Int4Fragments(const char* stage, const Worker& worker, u32 /*vectors*/)
      : stage(stage), worker(worker) {
    if constexpr (!Format::kReadsLate) read(0, 4);
  }

  template <class Operands>
  __device__ void multiply(const Operands& operands, u32 tiles, u32 vectors, MmaTile* acc) {
    for_each_tile_run<Op, kAtOnce>(tiles, vectors, [&](int first) {
      if constexpr (Format::kReadsLate) read(first, first + kAtOnce);
      MmaTile chains[kAtOnce][kGroups][kChains] = {};
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) {
          const uint4 b = Format::widen(codes, first + t, v);
          ptx::mma(chains[t][v * kGroups / kVectors][0], operands.a[v][0], b.x, b.y);
          ptx::mma(chains[t][v * kGroups / kVectors][kChains - 1], operands.a[v][1], b.z, b.w);
        }
      }
#pragma unroll
      for (int t = 0; t < kAtOnce; ++t)
        add_groups(chains[t], sides[first + t], operands, acc[first + t]);
    });
  }

 private:
  __device__ void read(int first, int end) {
#pragma unroll
    for (int i = first; i < end; ++i) {
      codes[i] = Format::codes_in(stage, worker, i);
      sides[i] = Format::sides_in(stage, worker, i);
      read_bits |= codes[i].x;
#pragma unroll
      for (const auto& group : sides[i].pairs) {
#pragma unroll
        for (const u32 pair : group) read_bits |= pair;
      }
    }
  }

  template <class Operands>
  static __device__ void add_groups(const MmaTile (&chains)[kGroups][kChains],
                                    const typename Format::Sides& sides, const Operands& operands,
                                    MmaTile& acc) {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneRows; ++i) {
        const auto side = [&](int nth) { return ptx::widen(sides.pairs[g][nth] >> i % 2 * 16); };
        const float sum_of_x = operands.group_sums[g][i / 2];
        float offset = kCodeOffset;
        if constexpr (Format::kZeros == Zeros::kNone) offset += 8;
        if constexpr (Format::kZeros == Zeros::kCodes) offset += side(1);
        const float sum = fmaf(-offset, sum_of_x, operands.total(chains[g], i));
        acc[i] = fmaf(side(0), sum, acc[i]);
        if constexpr (Format::kZeros == Zeros::kScaled) acc[i] = fmaf(side(1), sum_of_x, acc[i]);
      }
    }
  }
};

template <int kGroup, Zeros kKind>
struct Int4Format : WeightFormat {
  static constexpr Zeros kZeros = kKind;
  static constexpr int kSummedGroups = WARP_K / kGroup;
  // Four groups have chains enough, and twice as many would take too many registers.
  static constexpr bool kStacksOperands = kSummedGroups < 4;
  static constexpr int kSides = kZeros == Zeros::kNone ? 1 : 2;

  // Each group has a pair of scales, and perhaps a pair of zeros.
  struct alignas(kSummedGroups* kSides < 4 ? 4 * kSummedGroups * kSides : 16) Sides {
    u32 pairs[kSummedGroups][kSides];
  };

  template <class Op>
  using BFragments = Int4Fragments<Op>;
};

// This is our own copy. A unit's codes are followed by the Sides of each four lanes' columns.
template <int kGroup, bool kHasZeros>
struct Int4 : Int4Format<kGroup, kHasZeros ? Zeros::kCodes : Zeros::kNone> {
  using Sides = typename Int4::Int4Format::Sides;
  using Stage = TiledStage<4, 0, kUnitCodeBytes + 4 * sizeof(Sides)>;

  // Beside more than 8 rows, the registers hold the Sides of only one tile with four groups.
  static constexpr bool kReadsLate = kGroup == 32 && kLaneRows > 1;

  static __device__ uint4 codes_in(const char* stage, const Worker& worker, int tile) {
    return reinterpret_cast<const uint4*>(Stage::unit_in(stage, tile, worker.warp))[worker.lane];
  }

  static __device__ Sides sides_in(const char* stage, const Worker& worker, int tile) {
    const char* sides = Stage::unit_in(stage, tile, worker.warp) + kUnitCodeBytes;
    return reinterpret_cast<const Sides*>(sides)[worker.lane % 4];
  }

  static __device__ uint4 widen(const uint4 (&codes)[4], int tile, int v) {
    const u32 word = word_of(codes[tile], v);
    return {widen_codes(word, 0), widen_codes(word, 1), widen_codes(word, 2), widen_codes(word, 3)};
  }
};

}  // namespace mpk
