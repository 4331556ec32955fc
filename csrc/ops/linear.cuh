// output = residual + cap(scale * gate(norm(input) * weight^T + bias)), all but the product
// optional. All of a model's projections share this one copy of the code, which keeps it in the
// instruction cache. Its arguments are k and the norm's epsilon.
//
// A second block of batch rows goes over the same stages again, so a row's bits do not depend on
// the size of the batch.
#pragma once

#include "ops/inputs.cuh"
#include "ops/product.cuh"
#include "runtime/dispatcher.cuh"

namespace mpk {

// For a kernel that would otherwise spill: an input is not fetched while the last is multiplied.
#ifdef MPK_LEAN
constexpr bool kLean = true;
#else
constexpr bool kLean = false;
#endif

template <class Op>
struct Linear : Body {
  static_assert(kMaxRows <= 2 * kBlockRows);

  // What a thread adds to its outputs: pass rows `lane` and `lane + 32` of two batch rows.
  struct Addends {
    Half bias[2], residual[2][2];
  };

  static __device__ Pass first_pass(const Role& role) {
    return {role.tile().begin, role.tile().end, role.has(Op::up_weight)};
  }

  template <class Loader>
  static __device__ void load(Loader& loader) {
    const u32 k = loader.arguments().size;
    if (loader.has(Op::norm) && loader.lane == 0)
      ptx::prefetch_to_l2(loader.operand(Op::norm), k * sizeof(Half));
    Pass pass = first_pass(loader);
    do {
#pragma unroll 1
      for (u32 column = 0; column < k; column += kChunkColumns)
#pragma unroll 1
        for (u32 pass_row = 0; pass_row < kPassRows; pass_row += kStripRows) {
          if (!pass.has(pass_row)) continue;
          const u32 first = pass.output(pass_row);
          const Half* row = loader.operand(pass.is_up(pass_row) ? Op::up_weight : Op::weight,
                                           first + loader.lane);
          loader.stream_rows(row + column, min(kStripRows, pass.tile_end - first),
                             min(kChunkColumns, k - column) * sizeof(Half), kStripPitch);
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

  // Adds the chunks that were fetched together. The sums follow each one to its rows of the block.
  static __device__ void multiply_chunks(Worker& worker, const Pass& pass, const Inputs<Op>& inputs,
                                         u32 first, const Operands& a, float2 squares,
                                         bool is_last_use, Sums& sums) {
    const u32 offset = worker.lane / 4 * kStripPitch + inputs.column * sizeof(Half);
#pragma unroll 1
    for (u32 chunk = first; chunk < min(first + inputs.chunks_at_once(), inputs.chunks); ++chunk) {
      const u32 holder = inputs.diagonal_lane(inputs.place(chunk) + inputs.row);
      sums.squares[0] += __shfl_sync(kAllLanes, squares.x, holder);
      sums.squares[1] += __shfl_sync(kAllLanes, squares.y, holder);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        if (pass.has(strip * kStripRows))
          multiply_stage<Op>(worker, offset, inputs.steps_in(chunk), a, is_last_use,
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
      const float scale = norm_scale(inputs, row);
      float values[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        values[half] =
            total(worker, row, worker.lane + 32 * half) * scale + ptx::widen(addends.bias[half]);
      if (pass.is_gated) values[0] = gate<Op>(worker, values[0]) * values[1];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (const u32 pass_row = worker.lane + 32 * half;
            pass.has(pass_row) && !pass.is_up(pass_row))
          worker.write(worker.operand(Op::output, first_row + row) + pass.output(pass_row),
                       ptx::narrow(scale_and_cap(worker, values[half]) +
                                   ptx::widen(addends.residual[i][half])),
                       Op::pushes(worker.body()));
    }
  }

  static __device__ void run(Worker& worker) {
    constexpr u32 blocks = ceil_div(kRowLimit, kBlockRows);
    Pass pass = first_pass(worker);
    Inputs<Op> inputs{{worker}};
    if (!kLean) inputs.aim(0, 0);
    worker.await_inputs();
    if (!kLean) inputs.fetch();
    for (bool is_first = true; is_first || pass.advance(); is_first = false) {
      Addends addends = fetch_addends(worker, pass, 0);
      Sums sums, other_block;
#pragma unroll 1
      for (u32 first = 0, next; first < inputs.chunks; first = next) {
        next = first + inputs.chunks_at_once();
        const auto first_stage = worker.ring;
#pragma unroll 1
        for (u32 block = 0; block < blocks; ++block) {
          if (kLean) inputs.clear(), inputs.aim(first, block), inputs.fetch();
          inputs.complete();
          Operands a;
          const float2 squares = inputs.prepare(a);
          const bool is_last = block + 1 == blocks;
          if (!kLean && (!is_last || next < inputs.chunks || !pass.is_last())) {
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
        share_sums(worker, row, worker.rows(), sums);
        complete_addends(worker, pass, row, addends);
        worker.sync();
        write_outputs(worker, pass, inputs, row, addends);
      }
    }
  }
};

}  // namespace mpk
