// W4A16: a weight is (code - zero) * scale. The twins are in vllm_mpk/ir/int4.py.
//
// A small integer in 16 bits is a subnormal number, which the tensor cores take at full speed. So
// one mask makes two codes into an operand. The rest is done to each group's fp32 sum:
//
//     sum(x * weight) = scale * (sum(x * code) - zero * sum(x))
//
// So no weight is ever rounded. Machete's layout (machete.cuh) and our own share this arithmetic.
#pragma once

#include "gemm/tile_runs.cuh"
#include "gemm/tiled.cuh"

namespace mpk {

// The integer 1 is 2^-24 as a float16, and 2^-133 as a bfloat16. Such products would underflow
// float32, so a bfloat16 model's activations are 2^64 times too large (see operands.cuh).
constexpr float kProductScale = kFloat16 ? 0x1p24f : 0x1p69f;
constexpr u32 kLowNibbles = 0x000f000f;

enum class Zeros {
  kNone,    // Every zero is 8.
  kCodes,   // Each group has its zero, as a 16-bit number.
  kScaled,  // Each group has -zero * scale.
};

// These are a lane's weights in one stage. The Format says where they lie:
//
//     codes_in(stage, worker, i)               the i-th 16 bytes of the lane's codes
//     sides_in(stage, worker, tile)            the Sides of the pair that has the lane's outputs
//     widen(codes, tile, v)                    the B operands of vector v's two MMAs
//     products(chain, t)                       tile t's sum(x * code) in a run of tiles, where
//                                              chain(t, j) is what the j-th MMAs of tile t summed
template <class Op>
struct Int4Fragments {
  using Format = typename Op::Format;
  static constexpr int kGroups = Format::kSummedGroups;
  static constexpr int kAtOnce = Format::kReadsLate ? 1 : 2;  // It multiplies so many tiles.
  using Chains = TileRun<Format, kAtOnce>[kGroups][Format::kChains];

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
      Chains chains;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        uint4 b[kAtOnce];
#pragma unroll
        for (int t = 0; t < kAtOnce; ++t) b[t] = Format::widen(codes, first + t, v);
#pragma unroll
        for (int j = 0; j < 2; ++j)
          chains[v * kGroups / kVectors][j % Format::kChains].multiply(operands.a[v], b, j);
      }
#pragma unroll
      for (int t = 0; t < kAtOnce; ++t)
        add_groups(chains, t, sides[first + t], operands, acc[first + t]);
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
  __device__ void add_groups(const Chains& chains, int t, const typename Format::Sides& sides,
                             const Operands& operands, MmaTile& acc) const {
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneRows; ++i) {
        const u32 shift = 16 * (kIsTransposed<Format> ? worker.lane / 4 % 2 : i % 2);
        const auto side = [&](int nth) { return ptx::widen(sides.pairs[g][nth] >> shift); };
        const auto chain = [&](int tile, int j) { return chains[g][j].at(tile, i); };
        const float sum_of_x = operands.group_sums[g][kIsTransposed<Format> ? i : i / 2];
        float sum = Format::products(chain, t) * kProductScale;
        if constexpr (Format::kZeros == Zeros::kNone) sum += -8 * sum_of_x;
        if constexpr (Format::kZeros == Zeros::kCodes) sum = fmaf(-side(1), sum_of_x, sum);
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
  // MMAs on one accumulator run one after another, so each of a vector's two has its own chain.
  // Four groups have chains enough, and twice as many would take too many registers.
  static constexpr int kChains = kSummedGroups < 4 ? 2 : 1;
  static constexpr bool kTransposes = true;
  static constexpr int kSides = kZeros == Zeros::kNone ? 1 : 2;
  static constexpr int kPairs = kSummedGroups * kSides;

  // Each group has a pair of scales, and perhaps a pair of zeros.
  struct alignas(kPairs < 4 ? 4 * kPairs : 16) Sides {
    u32 pairs[kSummedGroups][kSides];
  };

  template <class Op>
  using BFragments = Int4Fragments<Op>;
};

// This is our own copy. A unit's codes are followed by the Sides of each pair of its outputs.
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
    return reinterpret_cast<const Sides*>(sides)[output_in_tile<Int4>(worker.lane, 0) / 2];
  }

  // With two chains, the second MMA takes the high nibbles where they are, 16 times too large.
  static __device__ uint4 widen(const uint4 (&codes)[4], int tile, int v) {
    const u32 low = word_of(codes[tile], v);
    const u32 high = low >> 8;
    const auto second = [](u32 bytes) {
      return Int4::kChains > 1 ? bytes & kLowNibbles << 4 : bytes >> 4 & kLowNibbles;
    };
    return {low & kLowNibbles, high & kLowNibbles, second(low), second(high)};
  }

  template <class Chain>
  static __device__ float products(Chain chain, int t) {
    if constexpr (Int4::kChains > 1) return fmaf(chain(t, 1), 1.f / 16, chain(t, 0));
    return chain(t, 0);
  }
};

}  // namespace mpk
