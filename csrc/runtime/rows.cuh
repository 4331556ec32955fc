// The batch's rows, as the engine gives them and as a burst carries them from iteration to
// iteration.
#pragma once

#include "ptx/memory.cuh"

namespace mpk {

struct Row {
  i64 slot;
  int token, position;
  u32 past;  // positions already in the KV cache
};

// A padding row, or one that has stopped. It computes on token 0 alone, and writes nothing.
__device__ inline Row idle_row() { return {-1, 0, 0, 0}; }

__device__ inline Row first_iteration(const Step& step, u32 row) {
  const Row live{step.slots[row], step.token_ids[row], static_cast<int>(step.positions[row]),
                 static_cast<u32>(max(step.lengths[row] - 1, 0))};
  return live.slot >= 0 ? live : idle_row();
}

// All but the token, which is not known yet. Within its budget a row's blocks are in the table.
__device__ inline Row next_iteration(const Step& step, u32 row, const Row& last, u32 iteration) {
  if (last.slot < 0 || iteration >= step.sampling[row].budget) return idle_row();
  const u32 past = last.past + 1;
  const i64 block = step.block_table[row * step.block_table_stride + past / step.block_size];
  return {block * step.block_size + past % step.block_size, 0, last.position + 1, past};
}

// Each iteration has its own column of samples, so a slow SM never finds this one overwritten.
__device__ inline Row with_token(const Step& step, u32 row, Row next, u32 iteration) {
  if (next.slot < 0) return next;
  next.token = ptx::load(step.sampled + row * step.burst + iteration - 1);
  bool stops = false;
#pragma unroll
  for (int stop : step.sampling[row].stops) stops |= next.token == stop;
  return stops ? idle_row() : next;
}

}  // namespace mpk
