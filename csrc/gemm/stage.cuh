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

// The loader sees a stage's part of a matrix as this. Strides are in elements.
struct StageSource {
  const char* first_row;  // The weight row of `first.output` starts here.
  u32 row_stride;
  const float* scales;  // This is the whole matrix's first scale.
  u32 scale_strides[2];
  Corner first;
  Corner last;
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

  // The stage that starts at `first` ends with the matrix's part before `end`, if that is nearer.
  static __device__ Corner last_from(Corner first, Corner end) {
    return {min(first.output + kRows, end.output) - 1, min(first.k + BLOCK_K, end.k) - 1};
  }

  // Weight rows start on 16 bytes, so a copy that is rounded up to those stays within its row.
  static __device__ Ranges ranges_of(const StageSource& source) {
    const u32 bytes = bytes_of(source.last.k + 1 - source.first.k);
    return {source.first_row + bytes_of(source.first.k), bytes_of(source.row_stride),
            source.last.output + 1 - source.first.output, ceil_div(bytes, 16) * 16};
  }

  // The weights come by TMA. The scales may have any strides, so lane i copies scale i by cp.async.
  static __device__ void load(Loader& loader, const StageSource& source) {
    loader.tma_load_stage<kRows, kPitch>(ranges_of(source), [&](char* stage, ptx::Barrier& full) {
      if constexpr (Format::kScales > 0) {
        if (loader.lane >= Format::kScales) return;
        const auto [row, column] = Format::place_of(loader.lane, source.first, source.last);
        const u32 offset = row * source.scale_strides[0] + column * source.scale_strides[1];
        ptx::cp_async_4(scales_in(stage) + loader.lane, source.scales + offset);
        full.track_cp_async();
      }
    });
  }

  // With narrow weights and more than two rows, the SM cannot catch up with a stream that ran ahead
  // into L2. The prefetch would only delay its activations.
  static __device__ void load(Prefetcher& prefetcher, const StageSource& source) {
    if (kTiles > 1 && prefetcher.rows() > 2)
      prefetcher.skip_stage();
    else
      prefetcher.prefetch_stage<kRows>(ranges_of(source));
  }
};

}  // namespace mpk
