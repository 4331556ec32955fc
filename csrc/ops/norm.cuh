// Norm computes output = (residual + rms_norm(input)) * factor. A warp takes a row, and each tile
// sums the squares of the whole row, or of its own group of columns.
//
// A norm that feeds a projection is usually fused into that GEMM instead. An untiled Norm makes the
// final hidden states, beside lm_head and off the critical path.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Norm : Body {
  static constexpr int kPairsAtOnce = Op::kTiled ? 32 : 4;  // A lane loads them in one trip to L2.

  static __device__ u32* pairs(const Worker& worker, int id, u32 row) {
    return reinterpret_cast<u32*>(worker.operand(id, row));
  }

  // An absent addend is a pair of zeros.
  template <int kId>
  static __device__ u32 load_addend(const Worker& worker, u32 row, u32 pair) {
    return kId == kAbsent ? 0 : ptx::load(pairs(worker, kId, row) + pair);
  }

  static __device__ void run(Worker& worker) {
    // Tiles start on multiples of 32 pairs, so a lane reads again only what it has itself polled.
    // With groups, they count from their own group's first.
    constexpr bool kIsTiled = Op::kTiled || Op::kGroups > 1;
    const u32 begin = kIsTiled ? worker.tile().begin / 2 : 0;
    const u32 end = (kIsTiled ? worker.tile().end : Op::kWidth) / 2;
    const u32 group = Op::kGroups > 1 ? begin : 0;
    const u32* weight = reinterpret_cast<const u32*>(worker.operand(Op::weight));
    float factor = 1;
    if constexpr (Op::factor != kAbsent) factor = ptx::widen(ptx::load(worker.operand(Op::factor)));
    worker.await_inputs();
    for (u32 row = worker.first_row(); row < worker.rows(); row += worker.row_stride()) {
      const u32* input = pairs(worker, Op::input, row);
      u32* output = pairs(worker, Op::output, row);

      // Wait for the residual and the input, and sum the input's squares.
      float squares;
      worker.poll([&] {
        Written written;
        if constexpr (Op::residual != kAbsent) {
          worker.for_each_index(begin, end, [&](u32 pair) {
            written.see(load_addend<Op::residual>(worker, row, pair));
            written.see(load_addend<Op::residual_remainder>(worker, row, pair));
          });
        }
        squares = 0;
#pragma unroll kPairsAtOnce
        for (u32 first = 0; first < Op::kWidth / 2; first += 32) {
          const bool exists = Op::kWidth % 64 == 0 || first + worker.lane < Op::kWidth / 2;
          const u32 bits = exists ? ptx::load(input + group + first + worker.lane) : 0;
          const float2 x = ptx::widen_pair(bits);
          written.see(bits);
          squares += x.x * x.x + x.y * x.y;
        }
        return written.all();
      });
      const float scale = rsqrtf(ptx::warp_sum(squares) * (1.f / Op::kWidth) + Op::kEpsilon);

      // Normalise the tile's columns, and add the residual with its remainder.
      worker.for_each_index(begin, end, [&](u32 pair) {
        const float2 x = ptx::widen_pair(ptx::load(input + pair));
        float2 gain = ptx::widen_pair(ptx::load(weight + (pair - group)));
        if constexpr (Op::kOffset != 0) gain = {gain.x + Op::kOffset, gain.y + Op::kOffset};
        u32* to = output + pair;
        float2 y = {x.x * scale * gain.x, x.y * scale * gain.y};
        if constexpr (Op::residual != kAbsent) {
          const float2 high = ptx::widen_pair(load_addend<Op::residual>(worker, row, pair));
          const float2 low =
              ptx::widen_pair(load_addend<Op::residual_remainder>(worker, row, pair));
          y = {y.x + (high.x + low.x), y.y + (high.y + low.y)};
        }
        if constexpr (Op::factor != kAbsent) y = {y.x * factor, y.y * factor};
        worker.write(to, ptx::narrow_pair(y.x, y.y));
        if constexpr (Op::remainder != kAbsent)
          worker.write(pairs(worker, Op::remainder, row) + pair,
                       ptx::narrow_remainder_pair(y.x, y.y));
      });
    }
  }
};

}  // namespace mpk
