// MXFP4 and NVFP4: a weight is an e2m1 value, times a factor for its group, times a float32 for its
// output. The twins are in vllm_mpk/ir/fp4.py.
//
// An e2m1's sign goes to the sign of a 16-bit number, and its other bits to either side of the
// mantissa's edge. That number is 2^126 times too small in bfloat16, and 2^14 times in float16. A
// group's factor is as much too large, so one exact multiplication applies both.
//
//     header   | a float32 for each output |
//     unit     | a word for each lane and vector | a word of factors for each output and group |
#pragma once

#include "gemm/tile_runs.cuh"
#include "gemm/tiled.cuh"

namespace mpk {

// The result holds pair `nth` of the word. The digits say which pair each bit belongs to:
//
//     half of a word    s0 s2 s3 s1  3  3  3  0  0  0  1  1  1  2  2  2
//     bfloat16           s  .  .  .  .  .  .  e  e  m  .  .  .  .  .  .
__device__ inline u32 widen_e2m1(u32 word, int nth) {
  constexpr int kMagnitudeBits[] = {6, 3, 0, 9};
  constexpr int kSignBits[] = {15, 12, 14, 13};
  constexpr int kTarget = kFloat16 ? 9 : 6;
  constexpr u32 kMagnitudes = 0x00070007 << kTarget;
  constexpr u32 kSigns = 0x80008000;

  const int shift = kTarget - kMagnitudeBits[nth];
  const u32 magnitudes = shift < 0 ? word >> -shift : word << shift;
  if (shift == 15 - kSignBits[nth]) return magnitudes & (kSigns | kMagnitudes);
  return ptx::and_or(magnitudes, kMagnitudes, word << (15 - kSignBits[nth]) & kSigns);
}

// These are a lane's weights in one stage.
template <class Op>
struct Fp4Fragments {
  using Format = typename Op::Format;
  using Stage = typename Format::Stage;

  uint4 codes[Stage::kTiles];
  u32 factors[Stage::kTiles];    // Byte v is for the lane's vector v.
  float2 scales[Stage::kTiles];  // They are for the lane's even and odd elements of a tile.
  u32 read_bits = 0;

  __device__ Fp4Fragments(const char* stage, const Worker& worker, u32 /*vectors*/) {
#pragma unroll
    for (int t = 0; t < Stage::kTiles; ++t) {
      const char* unit = Stage::unit_in(stage, t, worker.warp);
      codes[t] = reinterpret_cast<const uint4*>(unit)[worker.lane];
      factors[t] =
          reinterpret_cast<const u32*>(unit + kUnitCodeBytes)[worker.lane / Format::kGroupLanes];
      const float* own = reinterpret_cast<const float*>(Stage::header_in(stage, t)) +
                         output_in_tile<Format>(worker.lane, 0);
      scales[t] =
          kIsTransposed<Format> ? float2{*own, *own} : *reinterpret_cast<const float2*>(own);
      read_bits |= codes[t].x | factors[t] | __float_as_uint(scales[t].x);
    }
  }

  template <class Operands>
  __device__ void multiply(const Operands& operands, u32 tiles, u32 vectors, MmaTile* acc) const {
    for_each_tile_run<Op, 2>(tiles, vectors, [&](int first) {
      TileRun<Format, 2> chains[2];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const uint4 b[] = {widen(first, v), widen(first + 1, v)};
#pragma unroll
        for (int j = 0; j < 2; ++j) chains[j].multiply(operands.a[v], b, j);
      }
#pragma unroll
      for (int t = 0; t < 2; ++t) {
#pragma unroll
        for (int i = 0; i < 2 * kLaneRows; ++i) {
          const float scale = i % 2 ? scales[first + t].y : scales[first + t].x;
          acc[first + t][i] =
              fmaf(chains[0].at(t, i) + chains[1].at(t, i), scale, acc[first + t][i]);
        }
      }
    });
  }

 private:
  __device__ uint4 widen(int tile, int v) const {
    const u32 factor = Format::widen_factors(__byte_perm(factors[tile], 0, 0x4040 + 0x0101 * v));
    const auto pair = [&](int nth) {
      return ptx::multiply_pairs(widen_e2m1(word_of(codes[tile], v), nth), factor);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};

template <int kGroup>
struct Fp4 : WeightFormat {
  using Stage = TiledStage<4, MMA_N * sizeof(float), kUnitCodeBytes + MMA_N * WARP_K / kGroup>;
  template <class Op>
  using BFragments = Fp4Fragments<Op>;

  static constexpr bool kTransposes = true;
  static constexpr int kGroupLanes = kGroup / 8;  // So many lanes' vectors make a group.
};

// A factor is a bfloat16's exponent. A float16 model cannot have this format.
struct Mxfp4 : Fp4<32> {
  static __device__ u32 widen_factors(u32 bytes) { return bytes << 7; }
};

// A factor is an e5m3, which goes to the top of either range.
struct Nvfp4 : Fp4<16> {
  static __device__ u32 widen_factors(u32 bytes) {
    return kFloat16 ? bytes << 7 : (bytes << 4) + 0x70007000;
  }
};

}  // namespace mpk
