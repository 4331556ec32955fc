// A mixture of experts (MoE) is two grouped GEMMs, which share this one copy of the code. With
// e = the row's i-th expert, they compute:
//
//     gate-up   output[row][i] = silu(x * weight[e]^T) * (x * up_weight[e]^T), x = norm(input[row])
//     down      output[row]    = residual + sigmoid(shared_gate) * shared
//                                + scale * the weighted sum over i of input[row][i] * weight[e]^T
//
// Each product may have a bias, and the gate may be another SwiGLU or a GeGLU (see `SwiGlu` in
// ir/specs.py). Each expert may have a factor, which multiplies its weight in the sum.
//
// A task's arguments are K and the norm's epsilon. gemm/shapes.cuh shows the tiling, and
// moe/dispatch.cuh shows the items. An item's choices are the GEMM's M, so the rows that chose an
// expert share one read of its weights.
//
// In the down GEMM an SM keeps its outputs in registers while it visits every active expert, so the
// weighted sum needs no dependency. The sum goes in ascending order of expert, so a row's bits do
// not depend on what other rows chose.
#pragma once

#include "gemm/epilogue.cuh"
#include "moe/dispatch.cuh"
#include "moe/item_gemm.cuh"
#include "ops/elementwise.cuh"
#include "runtime/body.cuh"

namespace mpk {

template <class Op>
struct Experts {
  using Weights = ExpertWeights<Op>;
  using Stage = typename Op::Format::Stage;

  static __device__ bool is_gate_up(const Role& role) { return role.has(Op::up_weight); }

  // The dispatcher routes by the predicted logits, if there are any, and then by the true ones. The
  // loop lets both share one copy of the routing's code. With 32 rows the dispatcher has no
  // registers to spare for the expert prefetch.

  static __device__ void dispatch(Dispatcher& dispatcher) {
    dispatcher.await_inputs();
    ExpertPrefetch<Op> prefetch;
    bool is_prediction = kRowLimit <= BLOCK_M && dispatcher.has(Op::guess);
#pragma unroll 1
    while (true) {
      Routing<Op> routing(dispatcher, is_prediction ? Op::guess : Op::logits,
                          [&] { prefetch.issue_some(dispatcher); });
      if (!is_prediction) {
        if (is_gate_up(dispatcher))
          ExpertDispatch<Op>::enqueue_gate_up(dispatcher, routing);
        else
          ExpertDispatch<Op>::enqueue_down(dispatcher, routing);
        return dispatcher.end_items();
      }
      prefetch = ExpertPrefetch<Op>::from(dispatcher, routing);
      is_prediction = false;
    }
  }

  // The loader and the prefetcher run this producer loop.

  template <class Producer>
  static __device__ void load(Producer& producer) {
    const u32 k = producer.arguments().size;
    const u32 matrices = 1 + is_gate_up(producer);
    producer.for_each_item([&](const Item& item) {
      const u32 streams = streams_for<Op>(ItemGemm<Op>::padded_m(item) / BLOCK_M);
#pragma unroll 1
      for (u32 first_k = 0; first_k < k; first_k += BLOCK_K) {
#pragma unroll 1
        for (u32 starts = item.expert_starts; starts; starts &= starts - 1) {
          const u32 expert = producer.choices()[__ffs(starts) - 1].expert;
#pragma unroll 1
          for (u32 matrix = 0; matrix < streams * matrices; ++matrix) {
#pragma unroll 1
            for (u32 output = item.begin, end; output < item.end; output = end) {
              end = min(item.end, Weights::run_end(producer, output));
              const auto rows = Weights::run_from(
                  producer, kRereadsStages<Op> ? matrix : matrix % matrices, expert, output);
              Stage::load(producer, rows, {output, first_k}, {end, k});
            }
          }
        }
      }
    });
  }

  // The workers run the rest.

  // These are a thread's outputs [i][j] of the down GEMM, for row warp + 8 i and the tile's column
  // lane + 32 j.
  static constexpr int kWarpRows = kRowLimit / kWorkerWarps;
  using DownOutputs = float[kWarpRows][2];

  // A thread has biases [i][j], at m = warp + 8 i and n = lane + 32 j.
  struct Biases {
    Half at[kLaneRows][2];
  };

  // This issues the loads and does not wait. A bias is [expert][output], by any strides, since
  // gates and ups may alternate.
  static __device__ Biases fetch_biases(const Worker& worker, const Item& item,
                                        const NBlock& n_block, u32 first_m) {
    Biases biases{};
    if constexpr (Op::kHasBiases) {
#pragma unroll
      for (int i = 0; i < 2 * kLaneRows; ++i) {
        const u32 m = min(first_m + worker.warp + i / 2 * kWorkerWarps, item.num_choices - 1);
        const u32 output = min(n_block.output(worker.lane + i % 2 * 32), item.end - 1);
        const int id = n_block.is_up(i % 2 * 32) ? Op::up_bias : Op::bias;
        const Half* row = worker.operand(id, worker.choices()[m].expert);
        biases.at[i / 2][i % 2] = ptx::load(row + output * worker.stride(id, 1));
      }
    }
    return biases;
  }

  // In the down GEMM another warp sums a choice's partials, so its bias joins the first of them.
  static __device__ void add_to_partials(Worker& worker, const Biases& biases) {
    auto& first = worker.scratch<SplitKPartials>().values[0];
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i)
      first[worker.warp + i / 2 * kWorkerWarps][worker.lane + i % 2 * 32] +=
          ptx::widen(biases.at[i / 2][i % 2]);
    worker.sync();
  }

  // These are the two factors of a SwiGLU. The clamps keep a NaN, which fminf would hide.
  static __device__ float gate_factor(float gate) {
    if constexpr (Op::kIsGelu) return elementwise::gelu_tanh(gate);
    if constexpr (Op::kLimit != 0) gate = gate > Op::kLimit ? Op::kLimit : gate;
    return __fdividef(gate, 1 + __expf(-(Op::kAlpha * gate)));
  }

  static __device__ float up_factor(float up) {
    if constexpr (Op::kLimit != 0) {
      up = up > Op::kLimit ? Op::kLimit : up;
      up = up < -Op::kLimit ? -Op::kLimit : up;
    }
    return Op::kBeta != 0 ? up + Op::kBeta : up;
  }

  // The gate-up GEMM's epilogue applies the norm's scale and the gate, and stores the result.
  static __device__ void write_gated(Worker& worker, const Item& item, u32 first_m,
                                     const Biases& biases) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const u32 m = worker.warp + kWorkerWarps * i;
      const u32 output = item.begin + worker.lane;
      if (first_m + m >= item.num_choices || output >= item.end) continue;
      const Choice choice = worker.choices()[first_m + m];
      const float scale = norm_scale(Fragments<Op>{worker}, m);
      const auto projection = [&](u32 half) {
        const float product = reduce_split_k(worker, m, worker.lane + 32 * half) * scale;
        return Op::kHasBiases ? product + ptx::widen(biases.at[i][half]) : product;
      };
      const float gate = gate_factor(projection(0));
      const float y = gate * up_factor(projection(1));
      Half* to = worker.operand(Op::output, choice.row) + choice.top_k_index * Op::kInner + output;
      worker.write(to, ptx::narrow(y));
    }
  }

  // The down GEMM's epilogue adds each choice's result to its row's outputs, by its weight.
  static __device__ void add_weighted(Worker& worker, const Item& item, u32 first_m,
                                      DownOutputs& outputs) {
    // Lane m holds the m-block's choice m.
    const bool has_choice = worker.lane < min(item.num_choices - first_m, BLOCK_M);
    const Choice choice = worker.choices()[has_choice ? first_m + worker.lane : 0];
    float scaled_weight = choice.weight * Op::scale(worker.body());
    if constexpr (Op::kHasFactors)
      scaled_weight *= ptx::widen(ptx::load(worker.operand(Op::factors, choice.expert)));
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      // Visit the choices of this warp's row i, in their order.
      const bool is_of_row = has_choice && choice.row == worker.warp + kWorkerWarps * i;
#pragma unroll 1
      for (u32 lanes = __ballot_sync(kAllLanes, is_of_row); lanes; lanes &= lanes - 1) {
        const u32 m = __ffs(lanes) - 1;
        const float weight = __shfl_sync(kAllLanes, scaled_weight, m);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (32 * j >= item.end - item.begin) continue;
          const float y = reduce_split_k(worker, m, worker.lane + 32 * j);
          outputs[i][j] = fmaf(weight, y, outputs[i][j]);
        }
      }
    }
  }

  static __device__ void run_item(Worker& worker, const Item& item, ItemGemm<Op>& gemm,
                                  DownOutputs& outputs) {
    // Reading the lane anew keeps its arithmetic in the loop over items, which saves registers.
    if constexpr (!kMovesRegisters) worker.lane = ptx::lane();
    const NBlock n_block{item.begin, item.end, is_gate_up(worker)};
    gemm.begin(item);
    Biases biases = gemm.kFetchesAhead ? fetch_biases(worker, item, n_block, 0) : Biases{};
    Accumulators acc;
    Accumulators other_acc;
    gemm.multiply(item, n_block, acc, other_acc);

    // Epilogue: it takes one m-block at a time.
#pragma unroll 1
    for (u32 first_m = 0; first_m < gemm.padded_m(item); first_m += BLOCK_M) {
      if (first_m) acc = other_acc;
      if (!gemm.kFetchesAhead) biases = fetch_biases(worker, item, n_block, first_m);
      worker.sync();  // The old partials have been read.
      store_partials<typename Op::Format>(worker, first_m, item.num_choices, acc);
      worker.sync();  // Every warp's partials are stored.
      if (n_block.is_gated) {
        write_gated(worker, item, first_m, biases);
      } else {
        if constexpr (Op::kHasBiases) add_to_partials(worker, biases);
        add_weighted(worker, item, first_m, outputs);
      }
      __syncwarp();
    }
  }

  template <class Visit>
  static __device__ void for_each_output(const Worker& worker, DownOutputs& outputs, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kWarpRows; ++i) {
      const u32 row = worker.warp + i / 2 * kWorkerWarps;
      const u32 column = worker.tile().begin + worker.lane + i % 2 * 32;
      if (row < worker.rows() && column < worker.tile().end)
        visit(row, column, outputs[i / 2][i % 2]);
    }
  }

  // The down GEMM's outputs start as the residual plus the shared expert's part.
  static __device__ void init_outputs(const Worker& worker, DownOutputs& outputs) {
    worker.poll([&] {
      Written written;
      for_each_output(worker, outputs, [&](u32 row, u32 column, float& sum) {
        const auto load_or_zero = [&](int id, u32 at) {
          const Half value = worker.has(id) ? ptx::load(worker.operand(id, row) + at) : 0;
          written.see(value);
          return ptx::widen(value);
        };
        const float gate = load_or_zero(Op::shared_gate, 0);
        const float share = worker.has(Op::shared_gate) ? __fdividef(1, 1 + __expf(-gate)) : 1;
        const float residual =
            load_or_zero(Op::residual, column) + load_or_zero(Op::residual_remainder, column);
        sum = fmaf(share, load_or_zero(Op::shared, column), residual);
      });
      return written.all();
    });
  }

  static __device__ void run(Worker& worker) {
    DownOutputs outputs = {};
    worker.await_inputs();
    if (!is_gate_up(worker)) init_outputs(worker, outputs);
    worker.await_first_item();
    ItemGemm<Op> gemm{worker};
    worker.for_each_item([&](const Item& item) { run_item(worker, item, gemm, outputs); });
    if (!is_gate_up(worker)) {
      for_each_output(worker, outputs, [&](u32 row, u32 column, float sum) {
        store_sum<Op>(worker, row, column, sum);
      });
    }
  }
};

}  // namespace mpk
