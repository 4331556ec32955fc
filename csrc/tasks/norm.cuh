// RMS norm of whole rows, a warp a row. Norms that feed a projection are usually folded into it;
// this one makes the final hidden states, beside lm_head and off the critical path.
#pragma once

#include "runtime/dispatcher.cuh"

namespace mpk {

template <class Op>
struct Norm : Body {
  static __device__ void run(Worker& worker) {
    const u32* weight = reinterpret_cast<const u32*>(worker.operand(Op::weight));
    worker.await_inputs();
    for (u32 row = worker.warp; row < worker.rows(); row += kWorkerWarps) {
      const u32* input = reinterpret_cast<const u32*>(worker.operand(Op::input, row));
      u32* output = reinterpret_cast<u32*>(worker.operand(Op::output, row));
      float squares;
      worker.poll([&] {
        Written written;
        squares = 0;
#pragma unroll 4
        for (u32 pair = worker.lane; pair < Op::kWidth / 2; pair += 32) {
          const u32 bits = ptx::load(input + pair);
          const float2 x = ptx::widen_pair(bits);
          written.see(bits);
          squares += x.x * x.x + x.y * x.y;
        }
        return written.all();
      });
      const float scale = rsqrtf(ptx::warp_sum(squares) * (1.f / Op::kWidth) + Op::kEpsilon);
#pragma unroll 1
      for (u32 pair = worker.lane; pair < Op::kWidth / 2; pair += 32) {
        const float2 x = ptx::widen_pair(ptx::load(input + pair)),
                     gain = ptx::widen_pair(ptx::load(weight + pair));
        ptx::store(output + pair, ptx::narrow_pair(x.x * scale * gain.x, x.y * scale * gain.y));
      }
    }
  }
};

}  // namespace mpk
