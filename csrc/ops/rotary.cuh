// output[row] = the cosines, then the sines, of the row's position, in fp32. They come from the
// model's own table or frequencies, which already hold its RoPE scaling.
#pragma once

#include "runtime/dispatcher.cuh"

namespace mpk {

template <class Op>
struct Rotary : Body {
  static constexpr int kPairs = Op::kWidth / 2;

  static __device__ float2 cos_sin(const Worker& worker, int position, int pair) {
    if constexpr (Op::table != kAbsent) {
      const Half* entry = worker.operand(Op::table, position);
      return {ptx::widen(ptx::load(entry + pair)), ptx::widen(ptx::load(entry + kPairs + pair))};
    } else {
      // The angle is rounded to fp32 as the model rounds it. Reducing it in fp64 keeps it
      // accurate without sincosf, whose slow path needs a stack.
      const float angle =
          __fmul_rn(position, ptx::load(worker.operand<float>(Op::frequencies) + pair));
      const double turns = angle * 0.15915494309189535;
      float sine, cosine;
      sincospif(2 * static_cast<float>(turns - rint(turns)), &sine, &cosine);
      return {cosine * Op::kScale, sine * Op::kScale};
    }
  }

  static __device__ void run(Worker& worker) {
    worker.await_inputs();
    for (u32 item = 32 * worker.warp + worker.lane; item < worker.rows() * kPairs;
         item += kWorkerWarps * 32) {
      const u32 row = item / kPairs, pair = item % kPairs;
      const float2 angle = cos_sin(worker, worker.shared.rows[row].position, pair);
      float* output = worker.operand<float>(Op::output, row);
      ptx::store(output + pair, angle.x);
      ptx::store(output + kPairs + pair, angle.y);
    }
  }
};

}  // namespace mpk
