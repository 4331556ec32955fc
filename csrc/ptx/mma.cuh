// These functions wrap the tensor-core instructions: mma.sync, ldmatrix and movmatrix.
//
// All of them spread an 8 x 8 matrix over a warp in one way. A lane holds two neighbouring
// elements: in one register if they are 16 bits wide, and in two if they are fp32.
//
//           column  0 1   2 3   4 5   6 7
//                 +-----+-----+-----+-----+
//     MMA row 0   |  0  |  1  |  2  |  3  |    Each cell names its lane.
//     MMA row 1   |  4  |  5  |  6  |  7  |
//        ...      | ... |     |     |     |    MMA row = lane / 4
//     MMA row 7   | 28  | 29  | 30  | 31  |    column  = lane % 4 * 2
//                 +-----+-----+-----+-----+
#pragma once

#include "ptx/math.cuh"

namespace mpk {

constexpr int MMA_M = MPK_MMA_M;
constexpr int MMA_N = MPK_MMA_N;
constexpr int MMA_K = MPK_MMA_K;
static_assert(MMA_M == 16 && MMA_N == 8 && MMA_K == 16, "only m16n8k16 is wrapped here");

namespace ptx {

// The warp computes acc += A * B^T, in fp32. Each box is one 8 x 8 matrix of the layout above.
//
//              A: M x K           B: N x K          acc: M x N
//            k 0-7  k 8-15      k 0-7  k 8-15
//           +------+------+    +------+------+    +-----------+
//    m 0-7  | a.x  | a.z  |    |  b0  |  b1  |    | acc[0, 1] |
//           +------+------+    +------+------+    +-----------+
//    m 8-15 | a.y  | a.w  |                       | acc[2, 3] |
//           +------+------+                       +-----------+
template <bool kInFloat16 = kFloat16>
__device__ void mma(float (&acc)[4], uint4 a, u32 b0, u32 b1) {
#define MPK_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kInFloat16)
    MPK_MMA("f16");
  else
    MPK_MMA("bf16");
#undef MPK_MMA
}

__device__ inline u32 movmatrix_transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// The warp loads four 8 x 8 matrices from shared memory, into x, y, z and w. Lane i gives the
// address of MMA row i % 8 of matrix i / 8.
__device__ inline uint4 ldmatrix(const void* from) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(from))
               : "memory");
  return m;
}

__device__ inline uint4 ldmatrix_transposed(const void* from) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(from))
               : "memory");
  return m;
}

}  // namespace ptx
}  // namespace mpk
