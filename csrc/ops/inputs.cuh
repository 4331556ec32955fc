// A projection's input: the rows of the batch, in their order.
//
// A matrix instruction takes a block of 16 rows. A batch of up to four would leave most of them
// idle, so its next chunks ride in the spare ones, and one trip to L2 fetches up to eight chunks.
#pragma once

#include "ops/fragments.cuh"

namespace mpk {

template <class Op>
struct Inputs : Fragments<Op> {
  using Base = Fragments<Op>;
  using Base::column, Base::load, Base::values, Base::worker;

  const uint4* source;  // of the low row's last fetch; the high one is eight rows on
  u32 steps[2];         // of that fetch, in the low and the high row

  // Chunks lie 2^row_bits of the first eight rows apart.
  const u32 row_bits = kRowLimit > 8 ? 3 : 32 - __clz(worker.rows() - 1);
  const u32 row = worker.lane / 4 % (1 << row_bits), chunks_ahead = worker.lane / 4 >> row_bits;

  __device__ u32 chunks_at_once() const { return 8 >> row_bits; }

  // The block row that holds a chunk of batch row 0.
  __device__ u32 place(u32 chunk) const { return (chunk << row_bits) % 8; }

  // Names the next fetch. The norm's weight is no task's output, so it is fetched at once.
  __device__ void aim(u32 first_chunk, u32 block) {
    const u32 chunk = first_chunk + chunks_ahead, low = block * kBlockRows + row;
    const u32 offset = chunk * kChunkColumns + column;
    source = reinterpret_cast<const uint4*>(worker.operand(Op::input, low) + offset);
#pragma unroll
    for (int i = 0; i < 2; ++i) steps[i] = low + 8 * i < worker.rows() ? this->steps_in(chunk) : 0;
    if (this->is_normed)
      load(this->norm, reinterpret_cast<const uint4*>(worker.operand(Op::norm) + offset), steps[0]);
  }

  __device__ void fetch() {
    load(values[0], source, steps[0]);
    if constexpr (kRowLimit > 8) load(values[1], source + worker.stride(Op::input, 0), steps[1]);
  }

  // Fetches again until all is written. A column's rows are written together, so while the first
  // is missing the others are left alone, which spares the bandwidth.
  __device__ void complete() {
    worker.poll([&] {
      const Written written = this->written();
      const u32 missing = __ballot_sync(kAllLanes, !written.all());
      const bool leads = row == 0 || (missing >> 4 * place(chunks_ahead)) % 16 == 0;
      if (!written.all() && leads) fetch();
      return !missing;
    });
  }
};

}  // namespace mpk
