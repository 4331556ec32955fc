// Concat copies its inputs side by side. The tile's parts take the rows round-robin. The workers
// hold a whole row in their registers, so it costs one trip to L2.
#pragma once

#include "runtime/body.cuh"

namespace mpk {

// The generated Op::source_of gives this for a column of the output.
struct SourceColumn {
  int operand;
  u32 column;
};

template <class Op>
struct Concat : Body {
  static constexpr u32 kVectorColumns = sizeof(uint4) / sizeof(Half);
  static constexpr u32 kStride = kWorkerWarps * 32 * kVectorColumns;
  static constexpr u32 kVectors = ceil_div(Op::kWidth, kStride);  // Each thread holds this many.

  static __device__ uint4* at(const Worker& worker, int id, u32 row, u32 column) {
    return reinterpret_cast<uint4*>(worker.operand(id, row) + column);
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    const u32 first = (worker.warp * 32 + worker.lane) * kVectorColumns;
    worker.await_inputs();
#pragma unroll 1
    for (u32 row = tile.part; row < worker.rows(); row += tile.parts) {
      // Wait for the row. A thread that is past its end repeats its last vector.
      uint4 vectors[kVectors];
      worker.poll([&] {
#pragma unroll
        for (u32 i = 0; i < kVectors; ++i) {
          const SourceColumn from =
              Op::source_of(min(first + i * kStride, Op::kWidth - kVectorColumns));
          vectors[i] = ptx::load(at(worker, from.operand, row, from.column));
        }
        Written written;
#pragma unroll
        for (const uint4& vector : vectors) written.see(vector);
        return written.all();
      });
      worker.sync();  // A body that polls must see all of a row before it writes any of it.

#pragma unroll
      for (u32 i = 0; i < kVectors; ++i) {
        const u32 column = first + i * kStride;
        if (column < Op::kWidth) worker.write(at(worker, Op::output, row, column), vectors[i]);
      }
      __syncwarp();
    }
  }
};

}  // namespace mpk
