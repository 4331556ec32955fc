// A wide step has too many rows for each SM to hold their activations in registers. Its GEMM is
//
//     C[M x N] = A[M x K] * B[N x K]^T      A is the weights, and B is the activations,
//
// on wgmma, whose N is as small as the batch allows. Both operands come by TMA, in boxes (see
// ptx/wgmma.cuh): the weights through the ring, and the activations through the scratch space.
//
// A task has one block of up to 128 weight rows. Each of the two warpgroups takes half a stage:
//
//                      a tall block                      a deep block, of at most 64 rows
//                    <-- 128 bytes -->                 <-- 128 bytes --> <-- 128 bytes -->
//     weight row 0   |  warpgroup 0  |                 |  warpgroup 0   |  warpgroup 1   |
//     weight row 64  |  warpgroup 1  |
//
// A k-step is one stage, or two of a gated GEMM: the gate's and then the up projection's.
#pragma once

#include "ptx/wgmma.cuh"
#include "runtime/role.cuh"

namespace mpk {

constexpr u32 kBlockRows = 2 * WGMMA_M;
constexpr u32 kHalfStageBytes = WGMMA_M * kBoxRowBytes;
constexpr u32 kInputBoxK = kBoxRowBytes / sizeof(Half);
constexpr u32 kInputBoxRows = 32;   // The batch is padded to a multiple of this.
constexpr u32 kSplitGranule = 256;  // Split-K cuts at multiples of this, which are whole k-steps.
static_assert(kWorkerWarps == 8 && kStageBytes % kSwizzleBytes == 0);

// This is a task's part of the GEMM. With split-K, the output holds each split's sums side by side,
// and the tile's place there tells its split.
template <class Op>
struct WideTile {
  static constexpr u32 kBoxK = kBoxRowBytes / Op::WideFormat::kWeightBytes;

  u32 block_rows;
  u32 split;
  u32 first_output;
  u32 first_k;
  u32 end_k;

  __device__ explicit WideTile(const Role& role) : block_rows(Op::block_rows(role.body())) {
    const u32 k = role.arguments().size;
    const u32 outputs = Op::outputs(role.body());
    const u32 splits = max(Op::splits(role.body()), 1);
    const u32 granules = ceil_div(k, kSplitGranule);
    split = role.tile().begin / outputs;
    first_output = role.tile().begin % outputs;
    first_k = granules * split / splits * kSplitGranule;
    end_k = min(granules * (split + 1) / splits * kSplitGranule, k);
  }

  __device__ bool is_deep() const { return block_rows <= WGMMA_M; }
  __device__ u32 step_k() const { return kBoxK << is_deep(); }
};

// The scratch space is cut into slots, each of which holds the activations of one k-step. Every
// task starts at the first.
struct InputSlots {
  u32 bytes;
  u32 count;
  u32 index = 0;

  __device__ InputSlots(u32 padded_rows, u32 step_k)
      : bytes(padded_rows * step_k * sizeof(Half)),
        count(min(kScratchBytes / bytes, kInputQueueSize)) {}

  __device__ char* next(Shared& shared) {
    char* slot = shared.scratch + index * bytes;
    index = index + 1 == count ? 0 : index + 1;
    return slot;
  }
};

}  // namespace mpk
