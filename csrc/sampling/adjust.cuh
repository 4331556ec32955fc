// A request's penalties, logit_bias and min_tokens turn its logits into scores, which are sampled
// in their place. They are float32, as in vLLM: beside a bias of 100, a Half would lose the logit.
//
// The engine's tables describe the request as the launch found it. The kernel never writes them,
// and adds the tokens that the burst has made so far.
#pragma once

#include "runtime/worker.cuh"

namespace mpk {

__device__ inline bool is_adjusted(const Launch& launch, u32 row) {
  return launch.adjustments.rows[block_of_row(row)] >> lane_of_row(row) & 1;
}

// One warp makes a row's scores for one slice of the vocabulary. Each step overwrites some of the
// earlier ones' scores, and none reads any.
template <class Op>
class SliceScores {
 public:
  static __device__ void write(const Worker& worker, u32 row, u32 slice) {
    const SliceScores scores(worker, row, slice);
    scores.penalize_all();
    __syncwarp();  // This orders the lanes' stores to one score.
    scores.redo_bursts_and_biased();
    scores.mask_stops();  // Each step ends with such a barrier, so the warp may now read them.
  }

 private:
  static constexpr u32 kAtOnce = 12;  // A lane loads so many tokens' inputs in one trip to memory.

  struct Inputs {
    Half logit;
    int count;        // The request has made the token this often.
    u32 prompt_word;  // Its prompt has the token if bit token % 32 is set.
  };

  const Worker& worker;
  const Adjustment& adjustment;
  const u32 row;
  const u32 begin;
  const u32 end;

  __device__ SliceScores(const Worker& worker, u32 row, u32 slice)
      : worker(worker),
        adjustment(worker.launch.adjustments.by_row[row]),
        row(row),
        begin(slice * Op::kSpan),
        end(min(begin + Op::kSpan, Op::kVocabulary)) {}

  __device__ bool has(u32 token) const { return token - begin < end - begin; }

  template <class T>
  __device__ T entry(int table, u32 index) const {
    return ptx::load(worker.operand<T>(table, adjustment.table_row) + index);
  }

  __device__ Inputs load(u32 token) const {
    return {ptx::load(worker.operand(Op::logits, row) + token),
            entry<int>(Op::output_counts, token), entry<u32>(Op::prompt_mask, token / 32)};
  }

  __device__ void store(u32 token, float score) const {
    ptx::store(worker.operand<float>(Op::scores, row) + token, score);
  }

  __device__ float score(u32 token, Inputs inputs, float bias = 0) const {
    float x = ptx::widen(inputs.logit) + bias;
    if (inputs.count > 0 || inputs.prompt_word >> token % 32 & 1)
      x = __fmul_rn(x, x > 0 ? __fdividef(1, adjustment.repetition) : adjustment.repetition);
    return fmaf(-adjustment.frequency, inputs.count, x) -
           (inputs.count > 0 ? adjustment.presence : 0);
  }

  __device__ void penalize_all() const {
#pragma unroll 1
    for (u32 first = begin; first < end; first += 32 * kAtOnce) {
      // The last token stands in for those past the end.
      Inputs inputs[kAtOnce];
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i)
        inputs[i] = load(min(first + 32 * i + worker.lane, end - 1));
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        const u32 token = first + 32 * i + worker.lane;
        if (token < end) store(token, score(token, inputs[i]));
      }
      __syncwarp();
    }
  }

  // The lanes first take the burst's tokens, and then 32 of the biased ones at a time.
  __device__ void redo_bursts_and_biased() const {
    const Step& step = worker.launch.step;
    const u32 lane = worker.lane;
    const u32 made = worker.current().iteration;
    const u32 own_made = lane < made ? ptx::load(step.sampled + row * step.burst + lane) : kNone;
#pragma unroll 1
    for (u32 first = 0; first < 32 + adjustment.biases; first += 32) {
      u32 token = first ? kNone : own_made;
      float bias = 0;
      if (const u32 index = first - 32 + lane; first && index < adjustment.biases) {
        token = entry<u32>(Op::bias_tokens, index);
        bias = entry<float>(Op::biases, index);
      }
      if (!__any_sync(kAllLanes, has(token))) continue;
      Inputs inputs = load(has(token) ? token : begin);
#pragma unroll 1
      for (u32 i = 0; i < made; ++i) inputs.count += __shfl_sync(kAllLanes, own_made, i) == token;
      if (has(token)) store(token, score(token, inputs, bias));
      __syncwarp();
    }
  }

  __device__ void mask_stops() const {
    const bool is_short = worker.shared.rows[row].past + 1 < adjustment.min_length;
    worker.for_each_index(0, is_short ? adjustment.stops : 0, [&](u32 index) {
      const u32 token = entry<u32>(Op::stop_tokens, index);
      if (has(token)) store(token, ptx::minus_infinity());
    });
  }
};

}  // namespace mpk
