// AddNorm is all that lies between two projections on the residual stream of a wide step. Either of
// its lines may be absent:
//
//     output = residual + the sum of a projection's splits, in their order
//     normed = rms_norm(output)
//
// After experts, a split is one of the row's choices, and sigmoid(shared_gate) * shared is added
// too.
//
// The tile's parts take the rows round-robin. The workers hold a whole row in their registers, so
// it costs one trip to L2.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct AddNorm : Body {
  static constexpr u32 kStride = kWorkerWarps * 32 * 4;  // A thread takes four columns at a time.
  static constexpr u32 kRuns = ceil_div(Op::kWidth, kStride);
  static constexpr bool kAdds = Op::kSplits > 0;

  struct Scratch {
    float squares[2][kWorkerWarps];  // The two take turns, so a row needs only one sync.
  };

  static __device__ u32 column_of(const Worker& worker, u32 run) {
    return run * kStride + 4 * (32 * worker.warp + worker.lane);
  }

  static __device__ bool exists(const Worker& worker, u32 run) {
    return (run + 1) * kStride <= Op::kWidth || column_of(worker, run) < Op::kWidth;
  }

  // What is absent reads as zeros.
  template <class Four, class T>
  static __device__ Four load_four(const Worker& worker, int id, u32 row, u32 run, u32 offset = 0) {
    if (id == kAbsent || !exists(worker, run)) return {};
    const T* from = worker.operand<T>(id, row) + offset + column_of(worker, run);
    return ptx::load(reinterpret_cast<const Four*>(from));
  }

  static __device__ void store(const Worker& worker, int id, u32 row, u32 run, u64 four) {
    if (id != kAbsent && exists(worker, run))
      worker.write(reinterpret_cast<u64*>(worker.operand(id, row) + column_of(worker, run)), four);
  }

  // This leaves the row of the stream in `stream`, rounded.
  static __device__ void add(const Worker& worker, u32 row, u64 (&stream)[kRuns]) {
    uint4 partials[kRuns][kAdds ? Op::kSplits : 1];
    u64 remainders[kRuns];
    u64 shared[kRuns];
    const bool has_partials = !Op::kIsRouted || worker.shared.rows[row].slot >= 0;
    float share = 1;
    if constexpr (Op::shared_gate != kAbsent)
      share = sigmoid(ptx::widen(ptx::load(worker.operand(Op::shared_gate, row))));
#pragma unroll
    for (u32 run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int split = 0; split < Op::kSplits; ++split)
        partials[run][split] =
            load_four<uint4, float>(worker, Op::partials, row, run, split * Op::kWidth);
      stream[run] = load_four<u64, Half>(worker, Op::residual, row, run);
      shared[run] = load_four<u64, Half>(worker, Op::shared, row, run);
      remainders[run] = load_four<u64, Half>(worker, Op::residual_remainder, row, run);
    }
    if constexpr (kAdds) {
#pragma unroll
      for (u32 run = 0; run < kRuns; ++run) {
        float sums[4] = {};
        for (const uint4& partial : partials[run]) {
          const u32 bits[] = {partial.x, partial.y, partial.z, partial.w};
#pragma unroll
          for (u32 j = 0; j < 4; ++j) sums[j] += has_partials ? __uint_as_float(bits[j]) : 0;
        }
#pragma unroll
        for (u32 j = 0; j < 4; ++j) {
          if constexpr (Op::shared != kAbsent) sums[j] += share * widen_nth(shared[run], j);
          sums[j] += widen_nth(stream[run], j) + widen_nth(remainders[run], j);
        }
        stream[run] = narrow_four(sums);
#pragma unroll
        for (u32 j = 0; j < 4; ++j) sums[j] -= widen_nth(stream[run], j);
        store(worker, Op::output, row, run, stream[run]);
        store(worker, Op::remainder, row, run, narrow_four(sums));
      }
    }
  }

  static __device__ void normalize(Worker& worker, u32 row, const u64 (&stream)[kRuns],
                                   const u64 (&gains)[kRuns], float (&per_warp)[kWorkerWarps]) {
    float squares = 0;
#pragma unroll
    for (u32 i = 0; i < 4 * kRuns; ++i) {
      const float x = widen_nth(stream[i / 4], i % 4);
      squares = fmaf(x, x, squares);
    }
    squares = ptx::warp_sum(squares);
    if (worker.lane == 0) per_warp[worker.warp] = squares;
    worker.sync();  // Every warp's sum is stored.
    float total = 0;
#pragma unroll
    for (float sum : per_warp) total += sum;

    const float scale = rsqrtf(total * (1.f / Op::kWidth) + Op::kEpsilon);
#pragma unroll
    for (u32 run = 0; run < kRuns; ++run) {
      float y[4];
#pragma unroll
      for (u32 j = 0; j < 4; ++j)
        y[j] = widen_nth(stream[run], j) * scale * (Op::kOffset + widen_nth(gains[run], j));
      store(worker, Op::normed, row, run, narrow_four(y));
    }
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    u64 gains[kRuns];
#pragma unroll
    for (u32 run = 0; run < kRuns; ++run)
      gains[run] = load_four<u64, Half>(worker, Op::weight, 0, run);
    worker.await_inputs();
#pragma unroll 1
    for (u32 row = tile.part, turn = 0; row < worker.rows(); row += tile.parts, turn ^= 1) {
      u64 stream[kRuns];
      add(worker, row, stream);
      if constexpr (Op::normed != kAbsent)
        normalize(worker, row, stream, gains, worker.scratch<Scratch>().squares[turn]);
      __syncwarp();
    }
  }
};

}  // namespace mpk
