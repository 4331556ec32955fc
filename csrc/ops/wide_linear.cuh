// WideLinear is Linear for a wide step, without the norm and the residual, which AddNorm applies:
//
//     y      = input * weight^T + bias
//     y      = silu_or_gelu(y) * (input * up_weight^T + up_bias)
//     output = soft_cap(scale * y)
//
// With split-K, the output holds each split's part of that in fp32. A task's argument is K.
//
// The epilogue transposes the sums through the scratch space, 32 rows at a time. A warp then takes
// a row, and a lane takes four outputs, so that its stores are contiguous.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/wide/mainloop.cuh"

namespace mpk {

template <class Op>
struct WideLinear : WideGemm<Op> {
  using Gemm = WideGemm<Op>;
  using Sums = typename Gemm::Sums;

  static constexpr u32 kLaneOutputs = kBlockRows / 32;
  static constexpr u32 kLaneSums = kInputBoxRows / 2;  // A lane has so many sums of 32 rows.

  // Two of these take turns. In a deep block, each warpgroup's half is a part of the same sums.
  struct alignas(16) Transposed {
    float sums[2][kInputBoxRows][kBlockRows];

    // The swizzle spreads the four rows that a warp stores at once over the banks.
    __device__ float* at(u32 matrix, u32 row, u32 column) {
      return &sums[matrix][row][column ^ row / 2 % 4 * 8];
    }
  };

  // These are for each matrix, and each of the lane's outputs.
  struct Coefficients {
    float scales[2][kLaneOutputs];
    Half biases[2][kLaneOutputs] = {};
  };

  // This issues the loads and does not wait. Only the first split adds the bias.
  static __device__ Coefficients fetch_coefficients(const Worker& worker,
                                                    const WideTile<Op>& tile) {
    Coefficients found;
#pragma unroll
    for (u32 i = 0; i < 2 * kLaneOutputs; ++i) {
      const u32 matrix = i / kLaneOutputs;
      const u32 j = i % kLaneOutputs;
      const bool is_up = matrix && Gemm::is_gated(worker);
      const u32 output =
          min(tile.first_output + kLaneOutputs * worker.lane + j, Op::outputs(worker.body()) - 1);
      found.scales[matrix][j] = 1;
      if constexpr (Op::WideFormat::kScalesOutputs)
        found.scales[matrix][j] =
            ptx::load(worker.operand<float>(is_up ? Op::up_scales : Op::scales, output));
      if (worker.has(Op::bias) && tile.split == 0)
        found.biases[matrix][j] =
            ptx::load(worker.operand(is_up ? Op::up_bias : Op::bias) + output);
    }
    return found;
  }

  // This stores the matrix's first 32 rows, and moves the others down into their registers.
  static __device__ void store_next_rows(const Worker& worker, Transposed& to, u32 matrix,
                                         float (&sums)[kRowLimit / 2]) {
#pragma unroll
    for (u32 i = 0; i < kLaneSums; ++i) {
      const u32 row = i / 4 * 8 + worker.lane % 4 * 2 + i % 2;
      *to.at(matrix, row, 16 * worker.warp + worker.lane / 4 + i / 2 % 2 * 8) = sums[i];
    }
#pragma unroll
    for (u32 i = 0; i + kLaneSums < kRowLimit / 2; ++i) sums[i] = sums[i + kLaneSums];
  }

  static __device__ void read_products(const Worker& worker, Transposed& from, u32 matrix, u32 row,
                                       bool is_deep, const Coefficients& coefficients,
                                       float (&y)[kLaneOutputs]) {
    const u32 column = kLaneOutputs * worker.lane;
    const auto load = [&](u32 at) { return *reinterpret_cast<float4*>(from.at(matrix, row, at)); };
    const float4 own = load(column);
    const float4 other = is_deep ? load(column ^ WGMMA_M) : float4{};
    const float sums[] = {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
#pragma unroll
    for (u32 j = 0; j < kLaneOutputs; ++j)
      y[j] = fmaf(sums[j] * Op::WideFormat::kSumScale, coefficients.scales[matrix][j],
                  ptx::widen(coefficients.biases[matrix][j]));
  }

  // This is where a lane stores its outputs. A buffer's rows are padded, so that may be past the
  // last.
  struct Destination {
    char* first;
    u32 pitch;
    u32 rows;  // The lane stores none from this row on.

    __device__ explicit Destination(const Worker& worker) {
      const u32 size = Op::splits(worker.body()) ? sizeof(float) : sizeof(Half);
      const u32 column = worker.tile().begin + kLaneOutputs * worker.lane;
      first = worker.operand<char>(Op::output) + column * size;
      pitch = worker.stride(Op::output, 0) * size;
      rows = column < worker.tile().end ? worker.rows() : 0;
    }
  };

  // Each step takes all of the warp's rows, so that their latencies overlap.
  static __device__ void write_rows(const Worker& worker, Transposed& from, u32 first_row,
                                    bool is_deep, const Coefficients& coefficients,
                                    const Destination& to) {
    constexpr u32 kRows = kInputBoxRows / kWorkerWarps;
    const auto own_row = [&](u32 i) { return worker.warp + kWorkerWarps * i; };
    const bool is_split = Op::splits(worker.body());
    float y[kRows][kLaneOutputs];
#pragma unroll
    for (u32 i = 0; i < kRows; ++i)
      read_products(worker, from, 0, own_row(i), is_deep, coefficients, y[i]);
    if (Gemm::is_gated(worker)) {
#pragma unroll
      for (u32 i = 0; i < kRows; ++i) {
        float up[kLaneOutputs];
        read_products(worker, from, 1, own_row(i), is_deep, coefficients, up);
#pragma unroll
        for (u32 j = 0; j < kLaneOutputs; ++j) y[i][j] = silu_or_gelu<Op>(worker, y[i][j]) * up[j];
      }
    }
    for (auto& row : y) {
      for (float& value : row) value = scale_and_cap<Op>(worker, value);
    }

#pragma unroll
    for (u32 i = 0; i < kRows; ++i) {
      const u32 row = first_row + own_row(i);
      char* output = to.first + u64{row} * to.pitch;
      uint4 bits;
      memcpy(&bits, y[i], sizeof(bits));
      const u64 narrowed = narrow_four(y[i]);
      if (row < to.rows && is_split) ptx::store(reinterpret_cast<uint4*>(output), bits);
      if (row < to.rows && !is_split) worker.write(reinterpret_cast<u64*>(output), narrowed);
    }
  }

  static __device__ void run(Worker& worker) {
    const WideTile<Op> tile(worker);
    const Coefficients coefficients = fetch_coefficients(worker, tile);
    const Destination destination(worker);
    Sums sums = {};
    worker.await_inputs();
    Gemm::multiply(worker, tile, sums);

    worker.sync();  // Both warpgroups have read all of the activations.
#pragma unroll 1
    for (u32 first_row = 0; first_row < worker.rows(); first_row += kInputBoxRows) {
      Transposed& transposed = worker.scratch<Transposed[2]>()[first_row / kInputBoxRows % 2];
      store_next_rows(worker, transposed, 0, sums[0]);
      if (Gemm::is_gated(worker)) store_next_rows(worker, transposed, 1, sums[1]);
      worker.sync();  // These sums are stored, and the previous ones have been read.
      write_rows(worker, transposed, first_row, tile.is_deep(), coefficients, destination);
      __syncwarp();
    }
  }
};

}  // namespace mpk
