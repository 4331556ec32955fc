// These are the formats of ../formats.cuh that the wide GEMM reads. Each has:
//
//     kWeightBytes        the size of a stored weight
//     kSumScale           what the epilogue must first multiply each sum by
//     kScalesOutputs      whether the epilogue must multiply each output by a scale
//     kScalesStages       whether the loader must put scales behind each stage, by copy_scales()
//     multiply<kN>(...)   which adds a warpgroup's half of the next stage to its sums, and releases
//                         the stage. `input` is the first of that half's boxes of activations.
#pragma once

#include "gemm/formats.cuh"
#include "gemm/wide/shapes.cuh"
#include "runtime/worker.cuh"

namespace mpk {

template <u32 kN>
__device__ void pin_accumulators(float* acc) {
#pragma unroll
  for (u32 i = 0; i < kN / 2; ++i) ptx::pin(acc[i]);
}

// The result describes the j-th 16 columns, of boxes of kN rows that follow each other.
template <u32 kN>
__device__ u64 columns_of(u64 first_box, u32 j) {
  constexpr u32 kPerBox = kInputBoxK / WGMMA_K;
  return first_box + (j / kPerBox * kN * kBoxRowBytes + j % kPerBox * WGMMA_K * sizeof(Half)) / 16;
}

struct WideFormat {
  static constexpr float kSumScale = 1;
  static constexpr bool kScalesOutputs = false;
  static constexpr bool kScalesStages = false;
};

// These are the scales of a matrix that ends at `end`. Strides count elements.
struct BlockScales {
  const float* first;
  i64 row_stride;
  i64 column_stride;
  Corner end;
};

template <class Format>
struct Wide;

// The tensor cores read plain weights where they lie.
template <>
struct Wide<Plain> : WideFormat {
  static constexpr u32 kWeightBytes = sizeof(Half);

  template <u32 kN>
  static __device__ void multiply(Worker& worker, u64 input, float* acc) {
    const u64 weights = ptx::describe_box(worker.await_stage() + worker.warp / 4 * kHalfStageBytes);
    pin_accumulators<kN>(acc);
    ptx::wgmma_begin();
#pragma unroll
    for (u32 j = 0; j < kInputBoxK / WGMMA_K; ++j)
      ptx::wgmma<kN>(acc, columns_of<WGMMA_M>(weights, j), columns_of<kN>(input, j));
    ptx::wgmma_finish();
    pin_accumulators<kN>(acc);
    worker.release_stage_after(0);
  }
};

// FP8 weights pass through registers, where they are widened to the model's dtype, so that the
// activations need no conversion. Moved into a bfloat16's fields, a weight is kShortfall^2 times
// too small. The tensor cores keep subnormal sums, which then resolve 2^-29 where a typical weight
// is 2^6, so that is made up for afterwards.
struct WideFp8 : WideFormat {
  static constexpr u32 kWeightBytes = 1;
  static constexpr float kShortfall = kFloat16 ? 1 : 0x1p60f;

 protected:
  template <u32 kN>
  static __device__ void multiply_unscaled(const Worker& worker, const char* stage, u64 input,
                                           float* acc) {
    constexpr u32 kSteps = kBoxRowBytes / WGMMA_K;
    const u32 row = 16 * worker.warp + worker.lane / 4;
    const char* own = stage + row * kBoxRowBytes + worker.lane % 4 * 2;
    uint4 a[kSteps];
#pragma unroll
    for (u32 j = 0; j < kSteps; ++j) {
      const auto pair = [&](u32 offset) {
        return widen(*reinterpret_cast<const u16*>(own + 16 * (j ^ row % 8) + offset));
      };
      a[j] = {pair(0), pair(kSwizzleBytes), pair(8), pair(kSwizzleBytes + 8)};
      ptx::pin(a[j]);
    }

    pin_accumulators<kN>(acc);
    ptx::wgmma_begin();
#pragma unroll
    for (u32 j = 0; j < kSteps; ++j) ptx::wgmma<kN>(acc, a[j], columns_of<kN>(input, j));
    ptx::wgmma_finish();
    pin_accumulators<kN>(acc);
  }

 private:
  // In bfloat16, the NaN of e4m3 reads as 480.
  //
  //     sign-extended   s s s s s s s s s e e e e m m m
  //     bfloat16        s 0 0 0 0 e e e e m m m 0 0 0 0
  static __device__ u32 widen(u16 pair) {
    if constexpr (kFloat16) return ptx::fp8_to_float16_pairs(pair).x;
    return ptx::sign_extend_bytes(pair) << 4 & 0x87f087f0;
  }
};

template <>
struct Wide<Fp8Rows> : WideFp8 {
  static constexpr float kSumScale = kShortfall * kShortfall;
  static constexpr bool kScalesOutputs = true;

  template <u32 kN>
  static __device__ void multiply(Worker& worker, u64 input, float* acc) {
    multiply_unscaled<kN>(worker, worker.await_stage(), input, acc);
    worker.release_stage_after(0);  // The wgmmas have used every read.
  }
};

// A box is as wide as a block of scales, and eight weight rows never straddle one. So a stage has a
// scale for each eight of its rows.
template <>
struct Wide<Fp8Blocks> : WideFp8 {
  static_assert(Fp8Blocks::kBlock == kBoxRowBytes);
  static constexpr float kSumScale = kShortfall;
  static constexpr bool kScalesStages = true;
  static constexpr u32 kScales = kBlockRows / 8;

  static __device__ const float* scales_in(const char* stage) {
    return reinterpret_cast<const float*>(stage + 2 * kHalfStageBytes);
  }

  // The stage starts at `first`. Rows and columns past the matrix get its last scale.
  static __device__ void copy_scales(const BlockScales& scales, Corner first, bool is_deep,
                                     u32 lane, char* stage, ptx::Barrier& full) {
    const u32 i = lane % kScales;
    const bool is_next_box = is_deep && 8 * i >= WGMMA_M;
    const u32 output = min(first.output + 8 * i - is_next_box * WGMMA_M, scales.end.output - 1);
    const u32 k = min(first.k + is_next_box * kBoxRowBytes, scales.end.k - 1);
    const i64 offset = output / Fp8Blocks::kBlock * scales.row_stride +
                       k / Fp8Blocks::kBlock * scales.column_stride;
    ptx::cp_async<4>(scales_in(stage) + i, scales.first + offset);
    full.track_cp_async();
  }

  template <u32 kN>
  static __device__ void multiply(Worker& worker, u64 input, float* acc) {
    const char* stage = worker.await_stage();
    const float2 scales = reinterpret_cast<const float2*>(scales_in(stage))[worker.warp];
    float products[kN / 2] = {};
    multiply_unscaled<kN>(worker, stage, input, products);
    worker.release_stage_after(__float_as_uint(scales.x));
#pragma unroll
    for (u32 i = 0; i < kN / 2; ++i)
      acc[i] = fmaf(products[i], (i & 2 ? scales.y : scales.x) * kShortfall, acc[i]);
  }
};

}  // namespace mpk
