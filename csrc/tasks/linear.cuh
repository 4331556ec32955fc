// output = residual + cap(scale * gate(norm(input) * weight^T + bias)), all but the product
// optional. All of a model's projections share this one copy of the code, which keeps it in the
// instruction cache. Its arguments are the depth and the norm's epsilon.
//
// A task works in passes of 64 weight rows: 64 outputs, or 32 gates and their 32 ups. A stage
// holds a strip of 8 rows by one chunk of columns. Each warp keeps its columns of the input in
// registers for all strips of the chunk, so the input needs no shared memory at any depth. The
// warps' sums meet once a pass, in a fixed order. A second block of batch rows goes over the same
// stages again, so a row's bits do not depend on the size of the batch.
//
// The norm's weight multiplies the input, but its scale, one number a row, waits until the end:
// the squares are summed on the way, and the norm costs no hand-over and no pass of its own.
#pragma once

#include "runtime/dispatcher.cuh"
#include "tasks/inputs.cuh"

namespace mpk {

template <class Op>
struct Linear : Body {
  static constexpr int kStripRows = 8, kStrips = 8, kPassRows = kStrips * kStripRows;
  static constexpr int kRowsEach = kRowLimit > 8 ? 2 : 1;  // of a block, for a lane or a warp
  static constexpr int kPitch = kChunkColumns * sizeof(Half) + 64;
  static_assert(kStripRows * kPitch <= kStageBytes);
  static_assert(kStrips <= kStages && kMaxRows <= 2 * kBlockRows);
  using Operands = typename Inputs<Op>::Operands;

  struct Pass {
    u32 begin, tile_end;
    bool is_gated;

    __device__ explicit Pass(const Role& role)
        : begin(role.tile().begin), tile_end(role.tile().end), is_gated(role.has(Op::up_weight)) {}

    __device__ u32 outputs() const { return is_gated ? kPassRows / 2 : kPassRows; }
    __device__ bool is_up(u32 pass_row) const { return pass_row >= outputs(); }
    __device__ u32 output(u32 pass_row) const { return begin + (pass_row & (outputs() - 1)); }
    __device__ bool has(u32 pass_row) const { return output(pass_row) < tile_end; }
    __device__ bool is_last() const { return begin + outputs() >= tile_end; }
    __device__ bool advance() { return (begin += outputs()) < tile_end; }
  };

  // One warp's sums for one block of batch rows.
  struct Sums {
    float products[kStrips][4] = {}, squares[2] = {};
  };

  // What a thread adds to its outputs: pass rows `lane` and `lane + 32` of two batch rows.
  struct Addends {
    Half bias[2], residual[2][2];
  };

  struct Scratch {
    static constexpr int kSquares = kPassRows;  // in the padding that spreads rows over banks
    float sums[kWorkerWarps][kBlockRows][kPassRows + 8];
  };

  template <class Loader>
  static __device__ void load(Loader& loader) {
    const u32 depth = loader.arguments().size;
    if (loader.has(Op::norm) && loader.lane == 0)
      ptx::prefetch_to_l2(loader.operand(Op::norm), depth * sizeof(Half));
    Pass pass(loader);
    do {
#pragma unroll 1
      for (u32 column = 0; column < depth; column += kChunkColumns)
#pragma unroll 1
        for (u32 pass_row = 0; pass_row < kPassRows; pass_row += kStripRows) {
          if (!pass.has(pass_row)) continue;
          const u32 first = pass.output(pass_row);
          const Half* row = loader.operand(pass.is_up(pass_row) ? Op::up_weight : Op::weight,
                                           first + loader.lane);
          loader.stream_rows(row + column, min(kStripRows, pass.tile_end - first),
                             min(kChunkColumns, depth - column) * sizeof(Half), kPitch);
        }
    } while (pass.advance());
  }

  static __device__ Addends fetch_addends(const Worker& worker, const Pass& pass, u32 first_row) {
    Addends addends{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!pass.has(worker.lane + 32 * half)) continue;
      const u32 output = pass.output(worker.lane + 32 * half);
      if (worker.has(Op::bias))
        addends.bias[half] =
            ptx::load(worker.operand(pass.is_up(32 * half) ? Op::up_bias : Op::bias) + output);
      if (worker.has(Op::residual))
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i)
          if (const u32 row = first_row + worker.warp + kWorkerWarps * i; row < worker.rows())
            addends.residual[i][half] = ptx::load(worker.operand(Op::residual, row) + output);
    }
    return addends;
  }

  static __device__ void complete_addends(const Worker& worker, const Pass& pass, u32 first_row,
                                          Addends& addends) {
    worker.poll([&] {
      Written written;
#pragma unroll
      for (int i = 0; i < 2 * kRowsEach; ++i) written.see(addends.residual[i / 2][i % 2]);
      if (!written.all()) addends = fetch_addends(worker, pass, first_row);
      return written.all();
    });
  }

  static __device__ void multiply_stage(Worker& worker, u32 offset, u32 steps, const Operands& a,
                                        bool is_last_use, float (&sums)[4]) {
    const uint4* row = reinterpret_cast<const uint4*>(worker.await_stage() + offset);
    uint4 weights[kSteps] = {};
    u32 last_read = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      if (Op::kWholeChunks || step < steps) last_read |= (weights[step] = row[4 * step]).w;
    if (is_last_use) worker.release_stage_after(last_read);
    worker.ring.advance();

    float second_chain[4] = {};  // matrix instructions on one accumulator serialise
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::mma(sums, a[step][0], weights[step].x, weights[step].y);
      ptx::mma(second_chain, a[step][1], weights[step].z, weights[step].w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += second_chain[i];
  }

  // Adds the chunks that were fetched together. The sums follow each one to its rows of the block.
  static __device__ void multiply_chunks(Worker& worker, const Pass& pass, const Inputs<Op>& inputs,
                                         u32 first, const Operands& a, float2 squares,
                                         bool is_last_use, Sums& sums) {
    const u32 offset = worker.lane / 4 * kPitch + inputs.column * sizeof(Half);
#pragma unroll 1
    for (u32 chunk = first; chunk < min(first + inputs.chunks_at_once(), inputs.chunks); ++chunk) {
      const u32 holder = inputs.diagonal_lane(inputs.place(chunk) + inputs.row);
      sums.squares[0] += __shfl_sync(kAllLanes, squares.x, holder);
      sums.squares[1] += __shfl_sync(kAllLanes, squares.y, holder);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        if (pass.has(strip * kStripRows))
          multiply_stage(worker, offset, inputs.steps_in(chunk), a, is_last_use,
                         sums.products[strip]);
      const u32 next = chunk + 1 < inputs.chunks ? chunk + 1 : 0;
      if (const u32 rows_down = inputs.place(next) - inputs.place(chunk))
#pragma unroll
        for (auto& products : sums.products)
#pragma unroll
          for (int i = 0; i < 2; ++i)
            products[i] = __shfl_sync(kAllLanes, products[i], worker.lane - 4 * rows_down);
    }
  }

  static __device__ void share_sums(Worker& worker, u32 first_row, const Sums& sums) {
    const u32 row = worker.lane / 4, column = worker.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      if (first_row + row + 8 * i >= worker.rows()) continue;
      float* shared = worker.scratch<Scratch>().sums[worker.warp][row + 8 * i];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        *reinterpret_cast<float2*>(shared + strip * kStripRows + column) = {
            sums.products[strip][2 * i], sums.products[strip][2 * i + 1]};
      if (column == 0) shared[Scratch::kSquares] = sums.squares[i];
    }
  }

  // In the tanh approximation a GELU is, like a SiLU, its argument times a sigmoid.
  static __device__ float gate(const Worker& worker, float x) {
    const float logit = Op::is_gelu(worker.body()) ? x * (1.5957691f + 0.071354814f * x * x) : x;
    return __fdividef(x, 1 + __expf(-logit));
  }

  static __device__ float scale_and_cap(const Worker& worker, float x) {
    const float scale = Op::scale(worker.body()), cap = Op::soft_cap(worker.body());
    if (scale != 1) x *= scale;
    return cap ? cap * tanhf(x) : x;
  }

  static __device__ void write_outputs(Worker& worker, const Pass& pass, const Inputs<Op>& inputs,
                                       u32 first_row, const Addends& addends) {
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const u32 row = worker.warp + kWorkerWarps * i;
      if (first_row + row >= worker.rows()) continue;
      const auto total = [&](int pass_row) {
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < kWorkerWarps; ++warp)
          sum += worker.scratch<Scratch>().sums[warp][row][pass_row];
        return sum;
      };
      const float mean_square = __fdividef(total(Scratch::kSquares), inputs.depth);
      const float scale = inputs.is_normed ? rsqrtf(mean_square + worker.arguments().scalar) : 1;
      float values[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        values[half] = total(worker.lane + 32 * half) * scale + ptx::widen(addends.bias[half]);
      if (pass.is_gated) values[0] = gate(worker, values[0]) * values[1];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (const u32 pass_row = worker.lane + 32 * half;
            pass.has(pass_row) && !pass.is_up(pass_row))
          ptx::store(worker.operand(Op::output, first_row + row) + pass.output(pass_row),
                     ptx::narrow(scale_and_cap(worker, values[half]) +
                                 ptx::widen(addends.residual[i][half])));
    }
  }

  static __device__ void run(Worker& worker) {
    constexpr u32 blocks = ceil_div(kRowLimit, kBlockRows);
    Pass pass(worker);
    Inputs<Op> inputs{worker};
    inputs.aim(0, 0);
    worker.await_inputs();
    inputs.fetch();
    for (bool is_first = true; is_first || pass.advance(); is_first = false) {
      Addends addends = fetch_addends(worker, pass, 0);
      Sums sums, other_block;
#pragma unroll 1
      for (u32 first = 0, next; first < inputs.chunks; first = next) {
        next = first + inputs.chunks_at_once();
        const auto first_stage = worker.ring;
#pragma unroll 1
        for (u32 block = 0; block < blocks; ++block) {
          inputs.complete();
          Operands a;
          const float2 squares = inputs.prepare(a);
          const bool is_last = block + 1 == blocks;
          if (!is_last || next < inputs.chunks || !pass.is_last()) {
            inputs.aim(!is_last ? first : next < inputs.chunks ? next : 0, is_last ? 0 : 1);
            inputs.fetch();
          }
          worker.ring = first_stage;
          multiply_chunks(worker, pass, inputs, first, a, squares, is_last, sums);
          if (blocks > 1) swap(sums, other_block);
        }
      }
#pragma unroll 1
      for (u32 row = 0; row < blocks * kBlockRows; row += kBlockRows) {
        if (row) sums = other_block, addends = fetch_addends(worker, pass, row);
        if (row || !is_first) worker.sync();  // the previous sums have been read
        share_sums(worker, row, sums);
        complete_addends(worker, pass, row, addends);
        worker.sync();
        write_outputs(worker, pass, inputs, row, addends);
      }
    }
  }
};

}  // namespace mpk
