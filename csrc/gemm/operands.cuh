// This turns the activations that a warp has loaded (see fragments.cuh) into the MMA's A operands.
//
// An RMS norm can be fused in. Its weight multiplies A here, and the squares are summed on the way.
// Its scale is one number a row, so the epilogue applies it. The norm then costs no dependency and
// no second read of the activations.
#pragma once

#include "gemm/fragments.cuh"
#include "gemm/tile_runs.cuh"

namespace mpk {

template <class Op>
struct MmaOperands {
  // A bfloat16 model's activations are converted if the format's MMAs are in float16.
  static constexpr bool kInFloat16 = kFloat16 || Op::Format::kNeedsFloat16;

  // The kernel for 8 rows leaves MMA rows 8-15 unused, and the compiler would zero them anew for
  // each MMA. Where instructions are scarce, those rows hold the vector's second operand instead.
  // Both of its MMAs then take the same A, and the second one's sums are in the upper rows.
  static constexpr bool kIsStacked = kLaneRows == 1 && Op::Format::kStacksOperands;

  uint4 a[kVectors][2];  // Each vector makes the operands of two MMAs.
  // These are for the lane's two MMA rows. The sums of squares are the diagonal of A * A^T, so only
  // diagonal_lane(m) has those of MMA rows m and m + 8.
  float squares[2] = {};
  float scales[2] = {1, 1};  // A row of `a` is its activations over this.

  // A format with zero points needs each of its groups' sums of `a`, for the lane's two rows.
  static constexpr int kGroups = Op::Format::kSummedGroups;
  float group_sums[kGroups ? kGroups : 1][2];

  MmaOperands() = default;

  // A GEMM needs the squares only once, however many n-blocks it has.
  __device__ MmaOperands(const Fragments<Op>& input, bool needs_squares) {
    u32 pairs[2][kPairs];
    if (input.is_normed) {
      if (needs_squares) sum_squares(input);
#pragma unroll
      for (int i = 0; i < kLaneRows * kPairs; ++i) {
        const u32 x = pair(input.values[i / kPairs], i % kPairs);
        pairs[i / kPairs][i % kPairs] = weigh(input.worker, x, pair(input.norm, i % kPairs));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLaneRows * kPairs; ++i)
        pairs[i / kPairs][i % kPairs] = pair(input.values[i / kPairs], i % kPairs);
    }

    if constexpr (kInFloat16 && !kFloat16) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) scales[i] = convert_to_float16(pairs[i]);
    }
    if constexpr (kIsRaised) {
#pragma unroll
      for (int i = 0; i < kLaneRows * kPairs; ++i)
        pairs[i / kPairs][i % kPairs] = ptx::multiply_pairs(pairs[i / kPairs][i % kPairs], kRaise);
    }
    if constexpr (Op::Format::kHasMmaOrder) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) put_in_mma_order(pairs[i], input.worker.lane);
    }
#pragma unroll
    for (int j = 0; j < 2 * kVectors; ++j)
      a[j / 2][j % 2] = interleave(j, [&](int i, int nth) { return pairs[i][nth]; });
    if constexpr (kIsStacked) {
#pragma unroll
      for (auto& both : a) both[0] = both[1] = {both[0].x, both[1].x, both[0].z, both[1].z};
    }
    if constexpr (kGroups > 0) sum_groups();
  }

  // The second MMA of a vector has element i of its sums here.
  static __device__ int second(int i) { return kIsStacked ? i + 2 : i; }

  // Chain j has summed the j-th MMAs of some vectors. The result is element i of their total.
  static __device__ float total(const MmaTile (&chains)[2], int i) {
    return chains[0][i] + chains[1][second(i)];
  }

  // This lane holds element [m][m] of an 8 x 8 accumulator.
  static __device__ u32 diagonal_lane(u32 m) { return 4 * m + m / 2; }

 private:
  static constexpr int kPairs = 4 * kVectors;

  // Integer codes need bfloat16 activations that are 2^64 times too large (see int4.cuh).
  static constexpr bool kIsRaised = kGroups > 0 && !kFloat16;
  static constexpr u32 kRaise = 0x5f805f80;

  static __device__ u32 pair(const uint4 (&vectors)[kVectors], int nth) {
    const uint4 vector = vectors[nth / 4];
    const u32 pairs[] = {vector.x, vector.y, vector.z, vector.w};
    return pairs[nth % 4];
  }

  // The j-th MMA takes two pairs of each MMA row. The kernel for 8 rows has only the first row.
  template <class PairOf>
  static __device__ uint4 interleave(int j, PairOf pair_of) {
    const auto high = [&](int nth) { return kLaneRows > 1 ? pair_of(1, nth) : 0; };
    return {pair_of(0, 2 * j), high(2 * j), pair_of(0, 2 * j + 1), high(2 * j + 1)};
  }

  // The tensor cores sum the squares, in two chains for each MMA row.
  __device__ void sum_squares(const Fragments<Op>& input) {
    float sums[2][2][4] = {};
#pragma unroll
    for (int j = 0; j < 2 * kVectors; ++j) {
      const uint4 x = interleave(j, [&](int i, int nth) { return pair(input.values[i], nth); });
      ptx::mma(sums[0][j % 2], x, x.x, x.z);
      if constexpr (kLaneRows > 1) ptx::mma(sums[1][j % 2], x, x.y, x.w);
    }

    // The diagonal is in a lane's first column for an even MMA row, and in its second for an odd.
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float even = sums[i][0][2 * i] + sums[i][1][2 * i];
      const float odd = sums[i][0][2 * i + 1] + sums[i][1][2 * i + 1];
      squares[i] = input.worker.lane / 4 % 2 ? odd : even;
    }
  }

  // The tensor cores multiply by ones, so every output gets the sum.
  __device__ void sum_groups() {
    using Format = typename Op::Format;
    constexpr u32 kOnes = kIsRaised ? 0x1f801f80 : 0x3c003c00;  // They undo kRaise.
    const uint4 ones[] = {{kOnes, kOnes, kOnes, kOnes}};
    TileRun<Format, 1> chains[kGroups][Format::kChains];
#pragma unroll
    for (int j = 0; j < 2 * kVectors; ++j)
      chains[j / 2 * kGroups / kVectors][j % Format::kChains].multiply(a[j / 2], ones, j % 2);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int element = kIsTransposed<Format> ? i : 2 * i;
        group_sums[g][i] = chains[g][0].at(0, element);
        if constexpr (Format::kChains > 1) group_sums[g][i] += chains[g][1].at(0, element);
      }
    }
  }

  // Of each 32 k, an MMA row's lane t has pairs 4 t to 4 t + 3, and the MMA's own order gives it
  // pairs t, t + 4, t + 8 and t + 12. So the four lanes transpose each vector, in two steps.
  static __device__ void put_in_mma_order(u32 (&pairs)[kPairs], u32 lane) {
#pragma unroll
    for (int step = 1; step <= 2; ++step) {
      const bool is_upper = lane & step;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if (i & step) continue;
        const u32 other = __shfl_xor_sync(kAllLanes, is_upper ? pairs[i] : pairs[i + step], step);
        pairs[i] = is_upper ? other : pairs[i];
        pairs[i + step] = is_upper ? pairs[i + step] : other;
      }
    }
  }

  // Gemma's norm multiplies by 1 + weight. An FMA does not round that sum, which would lose the
  // weight's low bits.
  static __device__ u32 weigh(const Worker& worker, u32 x, u32 weight) {
    return Op::norm_offset(worker.body()) ? ptx::multiply_add_pairs(x, weight, x)
                                          : ptx::multiply_pairs(x, weight);
  }

  // A float16 has more digits than a bfloat16, but less range. So the warp's part of an MMA row is
  // divided by a power of two, which is returned, to put its largest value at the top of that
  // range. Every value within 2^29 of the largest is then exact, and the fields need only be moved:
  //
  //     bfloat16, less `excess` in the exponent    s 0 0 0 e e e e e m m m m m m m
  //     float16                                    s e e e e e m m m m m m m 0 0 0
  static __device__ float convert_to_float16(u32 (&pairs)[kPairs]) {
    constexpr u32 kTopExponent = 30;
    constexpr u32 kFloat16Bias = 15;

    // Find the largest magnitude among the MMA row's four lanes.
    u32 magnitudes[kPairs];
    u32 maxima[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      magnitudes[i] = ptx::absolute_pair(pairs[i]);
      maxima[i / 4] = i % 4 ? ptx::max_magnitudes(maxima[i / 4], magnitudes[i]) : magnitudes[i];
    }
    u32 largest = maxima[0];
#pragma unroll
    for (int v = 1; v < kVectors; ++v) largest = ptx::max_magnitudes(largest, maxima[v]);
    largest = max(largest, largest << 16);
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 2));

    // Lower each exponent, but not below 0, and move the fields.
    const u32 excess = max(largest >> 23, kTopExponent) - kTopExponent;
    const u32 lowering = __byte_perm(-(excess << 7), 0, 0x1010);
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[i] = ptx::add_halves_from_zero(magnitudes[i], lowering) << 3 | (pairs[i] & 0x80008000);

    // An infinity or a NaN among the values makes the scale a NaN.
    return fmaf(__uint_as_float(largest), 0, __uint_as_float((excess + kFloat16Bias) << 23));
  }
};

}  // namespace mpk
