// This is a GEMM's ring stage: its layout, and how the loader fills it.
//
// A stage holds one k-block of as many weight rows as its format lets fit, and their scales:
//
//                        <--------------- kPitch --------------->
//     weight row 0       | BLOCK_K weights             | padding |
//        ...
//     weight row kRows-1 | BLOCK_K weights             | padding |
//                        | kScales floats |
//
// Four lanes read neighbouring vectors of a weight row at once. The padding is as long as those, so
// the next weight row's lanes find other banks.
#pragma once

#include "gemm/formats.cuh"
#include "runtime/loader.cuh"

namespace mpk {

// The loader sees evenly spaced weight rows as this. It finds each once, and not for every stage,
// since a stage of narrow weights leaves it only a few hundred cycles.
struct WeightRows {
  const char* first_row;  // The weight row of `first_output` starts here.
  u32 first_output;
  u32 row_bytes;         // The next one starts this much later.
  const float* scales;   // This is the whole matrix's first scale.
  u32 scale_strides[2];  // They count elements.
};

template <class Format>
struct WeightStage {
  using Vector = typename Format::Vector;

  static constexpr int kTiles = sizeof(uint4) / sizeof(Vector);  // It has so many MMA tiles.
  static constexpr int kRows = kTiles * MMA_N;
  static constexpr int kPitch = (BLOCK_K / 8 + 4) * sizeof(Vector);
  static constexpr int kScalesOffset = kRows * kPitch;
  static_assert(kScalesOffset + Format::kScales * sizeof(float) <= kStageBytes);
  static_assert(kMmaTiles / kTiles <= kStages, "a second m-block reads a k-block's stages again");

  // The count must be a multiple of 8.
  template <class T>
  static __device__ T bytes_of(T weights) {
    return weights / 8 * sizeof(Vector);
  }

  static __device__ const float* scales_in(const char* stage) {
    return reinterpret_cast<const float*>(stage + kScalesOffset);
  }

  // This fills the stages of outputs [first.output, end.output), for the k-block from first.k on.
  // Weight rows start on 16 bytes, so a copy that is rounded up to those stays within its row.
  template <class Producer>
  static __device__ void load(Producer& producer, const WeightRows& rows, Corner first,
                              Corner end) {
    const u32 end_k = min(first.k + BLOCK_K, end.k);
    const u32 bytes = ceil_div(bytes_of(end_k - first.k), 16) * 16;
    const char* from =
        rows.first_row + u64{first.output - rows.first_output} * rows.row_bytes + bytes_of(first.k);
#pragma unroll 1
    do {
      const u32 count = min(kRows, end.output - first.output);
      const Ranges ranges{from, rows.row_bytes, count, bytes};
      load_stage(producer, ranges, rows, first, {first.output + count - 1, end_k - 1});
      from += kRows * rows.row_bytes;
      first.output += kRows;
    } while (first.output < end.output);
  }

 private:
  // The weights come by TMA. The scales may have any strides, so each is copied by cp.async. Spare
  // lanes repeat a copy, which costs less than a branch.
  static __device__ void load_stage(Loader& loader, const Ranges& ranges, const WeightRows& rows,
                                    Corner first, Corner last) {
    loader.tma_load_stage<kRows, kPitch>(ranges, [&](char* stage, ptx::Barrier& full) {
      if constexpr (Format::kScales > 0) {
        const u32 i = loader.lane % Format::kScales;
        const auto [row, column] = Format::place_of(i, first, last);
        const u32 offset = row * rows.scale_strides[0] + column * rows.scale_strides[1];
        ptx::cp_async_4(scales_in(stage) + i, rows.scales + offset);
        full.track_cp_async();
      }
    });
  }

  // With narrow weights and more than two rows, the workers cannot catch up with a stream that ran
  // ahead into L2. The prefetch would only delay their activations.
  static __device__ void load_stage(Prefetcher& prefetcher, const Ranges& ranges, const WeightRows&,
                                    Corner, Corner) {
    if (kTiles > 1 && prefetcher.rows() > 2)
      prefetcher.skip_stage();
    else
      prefetcher.prefetch_stage<kRows>(ranges);
  }
};

}  // namespace mpk
