// Rotary writes the cosines and then the sines of each row's RoPE angles, in fp32, for all layers
// to share. They come from the model's own table or frequencies, which already hold its scaling.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Rotary : Body {
  static constexpr int kAngles = Op::kWidth / 2;
  static constexpr double kOneOverTwoPi = 0.15915494309189535;

  static __device__ float2 cos_sin(const Worker& worker, int position, int index) {
    if constexpr (Op::table != kAbsent) {
      const Half* entry = worker.operand(Op::table, position);
      return {ptx::widen(ptx::load(entry + index)), ptx::widen(ptx::load(entry + kAngles + index))};
    } else {
      // The angle is rounded to fp32 as the model rounds it. Reducing it in fp64 keeps it
      // accurate without sincosf, whose slow path needs a stack.
      const float angle =
          __fmul_rn(position, ptx::load(worker.operand<float>(Op::frequencies) + index));
      const double revolutions = angle * kOneOverTwoPi;
      float sine;
      float cosine;
      sincospif(2 * static_cast<float>(revolutions - rint(revolutions)), &sine, &cosine);
      return {cosine * Op::kScale, sine * Op::kScale};
    }
  }

  // A thread takes one angle of one row at a time.
  static __device__ void run(Worker& worker) {
    worker.await_inputs();
    worker.for_each_index<1, kWorkerWarps>(0, worker.rows() * kAngles, [&](u32 i) {
      const u32 row = i / kAngles;
      const u32 index = i % kAngles;
      const float2 result = cos_sin(worker, worker.shared.rows[row].position, index);
      float* output = worker.operand<float>(Op::output, row);
      worker.write(output + index, result.x);
      worker.write(output + kAngles + index, result.y);
    });
  }
};

}  // namespace mpk
