// Elementwise evaluates a formula for each element of its tile, in float32. It runs the arithmetic
// that no GEMM or attention task could fuse, such as a hook that adds a steering vector.
//
// The formula is generated as Op::evaluate, from the functions and the Element below. A warp takes
// a row, and a lane takes every 32nd column of the tile, so any width and alignment will do.
#pragma once

#include "runtime/body.cuh"

namespace mpk {
namespace elementwise {

__device__ inline float add(float a, float b) { return a + b; }
__device__ inline float mul(float a, float b) { return a * b; }
__device__ inline float div(float a, float b) { return __fdividef(a, b); }
__device__ inline float neg(float x) { return -x; }
__device__ inline float tanh(float x) { return tanhf(x); }
using mpk::sigmoid;
__device__ inline float silu(float x) { return x * sigmoid(x); }
__device__ inline float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }

// This uses 1 + tanh(y) = 2 * sigmoid(2 * y).
__device__ inline float gelu_tanh(float x) {
  return x * sigmoid(x * (1.5957691f + 0.071354814f * x * x));
}

// An Element loads the operands of one output element. An operand repeats every `period` columns.
struct Element {
  const Worker& worker;
  u32 row;
  u32 column;
  Written& written;  // It is shown every activation that is loaded.

  __device__ float activation(int slot, u32 period) {
    const Half bits = ptx::load(worker.operand(slot, row) + column % period);
    written.see(bits);
    return ptx::widen(bits);
  }

  __device__ float weight(int slot, u32 period) const {
    return ptx::widen(ptx::load(worker.operand(slot) + column % period));
  }

  __device__ float float32_weight(int slot, u32 period) const {
    return ptx::load(worker.operand<float>(slot) + column % period);
  }
};

}  // namespace elementwise

template <class Op>
struct Elementwise : Body {
  static __device__ float evaluate(const Worker& worker, u32 row, u32 column, Written& written) {
    elementwise::Element element{worker, row, column, written};
    return Op::evaluate(element);
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    worker.await_inputs();
#pragma unroll 1
    for (u32 row = worker.first_row(); row < worker.rows(); row += worker.row_stride()) {
      // Wait for the tile's columns of every activation. The body is not `by_columns`, so it must
      // see them all before it writes any. The unused arithmetic is compiled away.
      worker.poll([&] {
        Written written;
        worker.for_each_index(tile.begin, tile.end,
                              [&](u32 column) { evaluate(worker, row, column, written); });
        return written.all();
      });

      // Compute the outputs. A lane reads again only what it has itself polled.
      Half* output = worker.operand(Op::output, row);
      worker.for_each_index(tile.begin, tile.end, [&](u32 column) {
        Written unused;
        const float value = evaluate(worker, row, column, unused);
        worker.write(output + column, ptx::narrow(value), Op::kPushes);
      });
    }
  }
};

}  // namespace mpk
