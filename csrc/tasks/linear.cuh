// output = residual + gate(norm(input) * weight^T + bias), each part but the product optional.
//
// A task works in passes of 64 weight rows: 64 outputs, or 32 gates and their 32 ups. A stage
// holds 8 rows by 1,024 columns (a chunk), of which each warp takes 128. The warp keeps those
// input columns in registers for the whole chunk, so the input needs no shared memory at any
// depth. The warps' sums meet once a pass, in a fixed order.
//
// The norm's weight multiplies the input, but its scale, one number a row, waits until the end:
// the squares are summed on the way, and the norm costs no hand-over and no pass of its own.
#pragma once

#include "runtime/roles.cuh"

namespace mpk {

template <class Op>
struct Linear {
  static constexpr bool kNormed = Op::norm != kAbsent, kGated = Op::up_weight != kAbsent;
  static constexpr int kChunkColumns = 1024, kChunks = ceil_div(Op::kDepth, kChunkColumns);
  static constexpr int kWarpColumns = kChunkColumns / kWorkerWarps, kSteps = kWarpColumns / 32;
  static constexpr int kStripRows = 8, kStrips = 8, kPassRows = kStrips * kStripRows;
  static constexpr int kPassOutputs = kGated ? kPassRows / 2 : kPassRows;
  static constexpr int kPitch = kChunkColumns * sizeof(bf16) + 64;
  static_assert(kStripRows * kPitch <= kStageBytes && Op::kDepth % 8 == 0);

  // A lane's eight columns of each step of 32, for batch rows lane / 4 and lane / 4 + 8. The
  // matrix instruction expects another order of columns, but a dot product does not care as long
  // as weights and inputs agree.
  struct Inputs {
    u32 column;  // of step 0, within a chunk
    const bf16* sources[3];
    bool live[3];
    uint4 values[3][kSteps] = {};  // the low row, the high row and the norm's weight

    __device__ explicit Inputs(const Worker& worker)
        : column(worker.warp * kWarpColumns + worker.lane % 4 * 8) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        sources[i] = worker.operand(Op::input, worker.lane / 4 + 8 * i) + column;
        live[i] = worker.lane / 4 + 8 * i < worker.rows();
      }
      sources[2] = kNormed ? worker.operand(Op::norm) + column : nullptr;
      live[2] = kNormed;
    }

    // Past the depth a stage holds stale bytes, which may be NaN: those columns read as zero.
    __device__ bool in_depth(u32 chunk, int step) const {
      return Op::kDepth % kChunkColumns == 0 ||
             chunk * kChunkColumns + column + 32 * step < Op::kDepth;
    }

    __device__ void fetch(u32 chunk, int count = 3) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const uint4* from = reinterpret_cast<const uint4*>(sources[i] + chunk * kChunkColumns);
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          if (!in_depth(chunk, step))
            values[i][step] = {};
          else if (live[i])
            values[i][step] = ptx::load(from + 4 * step);
      }
    }

    // Fetches again until the chunk is written. A column's rows are written together, so while
    // the first is missing the others are left alone, which spares the bandwidth.
    __device__ void complete(const Worker& worker, u32 chunk) {
      worker.poll([&] {
        Written written;
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          written.see(values[0][step]), written.see(values[1][step]);
        const u32 missing = __ballot_sync(kAllLanes, !written.all());
        if (!written.all() && (worker.lane < 4 || missing % 16 == 0)) fetch(chunk, 2);
        return !missing;
      });
    }
  };

  // What a thread adds to its outputs: pass rows `lane` and `lane + 32` of two batch rows.
  struct Addends {
    bf16 bias[2], residual[2][2];
  };

  struct Scratch {
    static constexpr int kSquares = kPassRows;  // in the padding that spreads rows over banks
    float sums[kWorkerWarps][kMaxRows][kPassRows + 8];
  };

  static __device__ u32 output_of(u32 pass, int pass_row) { return pass + pass_row % kPassOutputs; }
  static __device__ bool is_up(int pass_row) { return kGated && pass_row >= kPassOutputs; }

  static __device__ void load(Loader& loader) {
    const Tile tile = loader.tile();
    if constexpr (kNormed)
      if (loader.lane == 0)
        ptx::prefetch_to_l2(loader.operand(Op::norm), Op::kDepth * sizeof(bf16));
    for (u32 pass = tile.begin; pass < tile.end; pass += kPassOutputs)
#pragma unroll 1
      for (int column = 0; column < Op::kDepth; column += kChunkColumns)
#pragma unroll 1
        for (int pass_row = 0; pass_row < kPassRows; pass_row += kStripRows) {
          const u32 first = output_of(pass, pass_row);
          if (first >= tile.end) continue;
          const bf16* row =
              loader.operand(is_up(pass_row) ? Op::up_weight : Op::weight, first + loader.lane);
          loader.stream_rows(row + column, min(kStripRows, tile.end - first),
                             min(kChunkColumns, Op::kDepth - column) * sizeof(bf16), kPitch);
        }
  }

  static __device__ Addends fetch_addends(const Worker& worker, u32 pass, u32 end) {
    Addends addends{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 output = output_of(pass, worker.lane + 32 * half);
      if (output >= end) continue;
      if constexpr (Op::bias != kAbsent)
        addends.bias[half] =
            ptx::load(worker.operand(is_up(32 * half) ? Op::up_bias : Op::bias) + output);
      if constexpr (Op::residual != kAbsent)
#pragma unroll
        for (int i = 0; i < 2; ++i)
          if (const u32 row = worker.warp + kWorkerWarps * i; row < worker.rows())
            addends.residual[i][half] = ptx::load(worker.operand(Op::residual, row) + output);
    }
    return addends;
  }

  static __device__ void complete_addends(const Worker& worker, u32 pass, u32 end,
                                          Addends& addends) {
    if constexpr (Op::residual != kAbsent)
      worker.poll([&] {
        Written written;
#pragma unroll
        for (int i = 0; i < 4; ++i) written.see(addends.residual[i / 2][i % 2]);
        if (!written.all()) addends = fetch_addends(worker, pass, end);
        return written.all();
      });
  }

  // Turns one 16-column piece of the input into an A operand. A product of the input with its
  // own transpose has the rows' sums of squares on its diagonal.
  static __device__ uint4 prepare(uint4 a, u32 norm0, u32 norm1, float (&squares)[2][4]) {
    if constexpr (!kNormed) return a;
    ptx::mma(squares[0], a, a.x, a.z);
    ptx::mma(squares[1], a, a.y, a.w);
    return {ptx::multiply_pairs(a.x, norm0), ptx::multiply_pairs(a.y, norm0),
            ptx::multiply_pairs(a.z, norm1), ptx::multiply_pairs(a.w, norm1)};
  }

  static __device__ void multiply_stage(Worker& worker, const Inputs& inputs, u32 chunk,
                                        const uint4 (&a)[kSteps][2], float (&sums)[4]) {
    const u32 offset = worker.lane / 4 * kPitch + inputs.column * sizeof(bf16);
    const uint4* row = reinterpret_cast<const uint4*>(worker.await_stage() + offset);
    uint4 weights[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      if (inputs.in_depth(chunk, step)) weights[step] = row[4 * step];
    worker.release_stage();

    float second_chain[4] = {};  // matrix instructions on one accumulator serialise
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::mma(sums, a[step][0], weights[step].x, weights[step].y);
      ptx::mma(second_chain, a[step][1], weights[step].z, weights[step].w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += second_chain[i];
  }

  static __device__ void share_sums(Worker& worker, const float (&sums)[kStrips][4],
                                    const float (&squares)[2][4]) {
    const u32 row = worker.lane / 4, column = worker.lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (row + 8 * i >= worker.rows()) continue;
      float* shared = worker.scratch<Scratch>().sums[worker.warp][row + 8 * i];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        *reinterpret_cast<float2*>(shared + strip * kStripRows + column) = {sums[strip][2 * i],
                                                                            sums[strip][2 * i + 1]};
      if (kNormed && column == row / 2 * 2)
        shared[Scratch::kSquares] = row % 2 ? squares[i][2 * i + 1] : squares[i][2 * i];
    }
  }

  static __device__ void write_outputs(Worker& worker, u32 pass, u32 end, const Addends& addends) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 row = worker.warp + kWorkerWarps * i;
      if (row >= worker.rows()) continue;
      const auto total = [&](int pass_row) {
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < kWorkerWarps; ++warp)
          sum += worker.scratch<Scratch>().sums[warp][row][pass_row];
        return sum;
      };
      const float scale =
          kNormed ? rsqrtf(total(Scratch::kSquares) * (1.f / Op::kDepth) + Op::kEpsilon) : 1;
      float values[2];
#pragma unroll
      for (int half = 0; half < 2; ++half)
        values[half] = total(worker.lane + 32 * half) * scale + ptx::widen(addends.bias[half]);
      if (kGated) values[0] = __fdividef(values[0], 1 + __expf(-values[0])) * values[1];
#pragma unroll
      for (int half = 0; half < kPassOutputs / 32; ++half)
        if (const u32 output = pass + worker.lane + 32 * half; output < end)
          ptx::store(worker.operand(Op::output, row) + output,
                     ptx::narrow(values[half] + ptx::widen(addends.residual[i][half])));
    }
  }

  static __device__ void run(Worker& worker) {
    const Tile tile = worker.tile();
    Inputs inputs(worker);
    worker.await_inputs();
    inputs.fetch(0);
    for (u32 pass = tile.begin; pass < tile.end; pass += kPassOutputs) {
      const bool last_pass = pass + kPassOutputs >= tile.end;
      Addends addends = fetch_addends(worker, pass, tile.end);
      float sums[kStrips][4] = {}, squares[2][4] = {};
#pragma unroll 1
      for (u32 chunk = 0; chunk < kChunks; ++chunk) {
        inputs.complete(worker, chunk);
        uint4 a[kSteps][2];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const uint4 low = inputs.values[0][step], high = inputs.values[1][step],
                      norm = inputs.values[2][step];
          a[step][0] = prepare({low.x, high.x, low.y, high.y}, norm.x, norm.y, squares);
          a[step][1] = prepare({low.z, high.z, low.w, high.w}, norm.z, norm.w, squares);
        }
        if (chunk + 1 < kChunks || !last_pass) inputs.fetch(chunk + 1 < kChunks ? chunk + 1 : 0);
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          if (output_of(pass, strip * kStripRows) < tile.end)
            multiply_stage(worker, inputs, chunk, a, sums[strip]);
      }
      if (pass != tile.begin) worker.sync();  // the previous pass's sums have been read
      share_sums(worker, sums, squares);
      complete_addends(worker, pass, tile.end, addends);
      worker.sync();
      write_outputs(worker, pass, tile.end, addends);
    }
  }
};

}  // namespace mpk
