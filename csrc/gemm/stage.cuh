// This is the ring stage of a format of rows: how the loader fills it, and how a worker uses it.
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
//
// cp.async is faster if it fills whole lines of the banks. So without TMA, 16-bit weights have a
// swizzle and no padding. In FP8 that gains nothing, and its addresses take too many registers.
#pragma once

#include "gemm/formats.cuh"
#include "gemm/fragments.cuh"
#include "runtime/loader.cuh"

namespace mpk {

// These two fill a stage of kTiles MMA tiles, in any format. Loader::load_stage has the rest.
template <int kTiles, int kMost, int kPitch, int kSwizzle = 0, class CopyExtras>
__device__ void stream_stage(Loader& loader, const Ranges& ranges, CopyExtras copy_extras) {
  loader.load_stage<kMost, kPitch, kSwizzle, /*kIsNarrow=*/(kTiles > 1)>(ranges, copy_extras);
}

// With narrow weights and more than two rows, the workers cannot catch up with a stream that ran
// ahead into L2. The prefetch would only delay their activations.
template <int kTiles, int kMost, int kPitch, int kSwizzle = 0, class CopyExtras>
__device__ void stream_stage(Prefetcher& prefetcher, const Ranges& ranges, CopyExtras) {
  if (kTiles > 1 && prefetcher.rows() > 2)
    prefetcher.skip_stage();
  else
    prefetcher.prefetch_stage<kMost>(ranges);
}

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
struct RowStage {
  using Source = WeightRows;
  using Vector = typename Format::Vector;

  static constexpr int kTiles = sizeof(uint4) / sizeof(Vector);  // It has so many MMA tiles.
  static constexpr int kRows = kTiles * MMA_N;
  static constexpr int kQuadBytes = 4 * sizeof(Vector);
  static constexpr int kSwizzle = ptx::kHasTma || kTiles > 1 ? 0 : kQuadBytes;
  static constexpr int kPitch = BLOCK_K / 8 * sizeof(Vector) + (kSwizzle ? 0 : kQuadBytes);
  static constexpr int kScalesOffset = kRows * kPitch;
  static_assert(kScalesOffset + Format::kScales * sizeof(float) <= kStageBytes);

  // The count must be a multiple of 8.
  template <class T>
  static __device__ T bytes_of(T weights) {
    return weights / 8 * sizeof(Vector);
  }

  static __device__ const float* scales_in(const char* stage) {
    return reinterpret_cast<const float*>(stage + kScalesOffset);
  }

  // This is the lane's vector v of MMA tile t.
  static __device__ Vector vector_in(const char* stage, const Worker& worker, int t, int v) {
    const u32 row = worker.lane / 4;
    if constexpr (kSwizzle == 0) {
      const char* own = stage + row * kPitch + bytes_of(first_k_of(worker));
      return reinterpret_cast<const Vector*>(own + t * MMA_N * kPitch)[4 * v];
    } else {
      const u32 own = bytes_of(first_k_of(worker)) + v * kQuadBytes;
      const char* line = stage + (t * MMA_N + row) * kPitch;
      return *reinterpret_cast<const Vector*>(line + swizzled<kSwizzle>(own, row));
    }
  }

  template <class Op>
  static __device__ WeightRows find(const Role& role, bool is_up) {
    const int weight = is_up ? Op::up_weight : Op::weight;
    WeightRows rows{role.operand<char>(weight), 0, bytes_of(u32(role.stride(weight, 0)))};
    if constexpr (Format::kScales > 0) {
      const int scales = is_up ? Op::up_scales : Op::scales;
      rows.scales = role.operand<float>(scales);
      rows.scale_strides[0] = role.stride(scales, 0);
      rows.scale_strides[1] = role.stride(scales, 1);
    }
    return rows;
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
  // The scales may have any strides, so each is copied by cp.async. Spare lanes repeat a copy,
  // which costs less than a branch.
  template <class Producer>
  static __device__ void load_stage(Producer& producer, const Ranges& ranges,
                                    const WeightRows& rows, Corner first, Corner last) {
    const auto copy_scales = [&](char* stage, ptx::Barrier& full) {
      if constexpr (Format::kScales > 0) {
        const u32 i = producer.lane % Format::kScales;
        const auto [row, column] = Format::place_of(i, first, last);
        const u32 offset = row * rows.scale_strides[0] + column * rows.scale_strides[1];
        ptx::cp_async<4>(scales_in(stage) + i, rows.scales + offset);
        if constexpr (ptx::kHasTma) full.track_cp_async();
      }
    };
    stream_stage<kTiles, kRows, kPitch, kSwizzle>(producer, ranges, copy_scales);
  }
};

// These are a lane's weights in one stage, and their scales.
template <class Op, class Format>
struct RowFragments {
  using Stage = RowStage<Format>;
  using Vector = typename Format::Vector;
  static constexpr bool kIsScaled = Format::kScales > 0;

  Vector stored[Stage::kTiles][kVectors] = {};
  float2 scales[Stage::kTiles] = {};
  u32 read_bits = 0;  // It depends on every read of the stage.

  RowFragments() = default;

  // Only the lane's first `vectors` lie within K.
  __device__ RowFragments(const char* stage, const Worker& worker, u32 vectors) {
#pragma unroll
    for (int t = 0; t < Stage::kTiles; ++t) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (Op::kWholeKBlocks || v < vectors) stored[t][v] = Stage::vector_in(stage, worker, t, v);
        read_bits |= stored[t][v].y;
      }
      if constexpr (kIsScaled) {
        scales[t] = Format::read(Stage::scales_in(stage), t, worker.warp, worker.lane);
        read_bits |= __float_as_uint(scales[t].x);
      }
    }
  }

  template <class Operands>
  __device__ void multiply(const Operands& operands, u32 /*tiles*/, u32 /*vectors*/,
                           MmaTile* acc) const {
    // Issue each tile's MMAs in two chains, since those on one accumulator run one after another.
    constexpr bool kInFloat16 = Operands::kInFloat16;
    MmaTile chains[Stage::kTiles][2] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int t = 0; t < Stage::kTiles; ++t) {
        const uint4 b = Format::widen(stored[t][v]);
        ptx::mma<kInFloat16>(kIsScaled ? chains[t][0] : acc[t], operands.a[v][0], b.x, b.y);
        ptx::mma<kInFloat16>(chains[t][1], operands.a[v][1], b.z, b.w);
      }
    }

    // Add the chains up, by the scales of their weights and of their activations.
#pragma unroll
    for (int t = 0; t < Stage::kTiles; ++t) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneRows; ++i) {
        if constexpr (kIsScaled) {
          const float row_scale = operands.scales[i / 2] * ptx::kFp8Shrinkage;
          const float scale = __fmul_rn(i % 2 ? scales[t].y : scales[t].x, row_scale);
          acc[t][i] = fmaf(operands.total(chains[t], i), scale, acc[t][i]);
        } else {
          acc[t][i] += chains[t][1][operands.second(i)];
        }
      }
    }
  }
};

}  // namespace mpk
