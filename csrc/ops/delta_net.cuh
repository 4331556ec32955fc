// DeltaNet is all of a gated delta net between its projections: the convolution, the delta rule and
// the gated norm. A tile is a key head, and an item is one of its value heads for one request.
//
// An item's state is loaded while its inputs are on their way, and stored after its outputs.
//
// The value heads of a key head all read the history of its query and key, on different SMs. Each
// takes a ticket from the tile's pool once it has, and the last one stores the new history.
#pragma once

#include "state/convolution.cuh"
#include "state/delta_rule.cuh"

namespace mpk {

template <class Op>
struct DeltaNet : StateBody<DeltaNet<Op>, Op, Op::kGroupSize> {
  using Stored = typename Op::StateDtype;

  // Two warps prepare each of a head's four vectors. Their operands are in this order too.
  enum Vector : u32 { kQuery, kKey, kValue, kGate, kVectors };
  static constexpr u32 kLongest = Op::kKeySize > Op::kValueSize ? Op::kKeySize : Op::kValueSize;
  static constexpr u32 kPerLane = ceil_div(kLongest, 64);
  static_assert(kWorkerWarps == 2 * kVectors && Op::gate == Op::query + kGate);
  static_assert(kMaxRows <= kCounterStride, "a pool has a ticket counter for each row");

  struct Scratch {
    alignas(16) float vectors[kMaxQueries][kVectors][kLongest];
    bool is_last;  // The key head's other items have all loaded their history.
  };

  // These say where an item's part of each tensor is.

  static __device__ u32 head_of(const Role& role, const StateRequest& request) {
    return role.tile().begin * Op::kGroupSize + request.share;
  }

  static __device__ u32 size_of(u32 vector) {
    return vector < kValue ? Op::kKeySize : Op::kValueSize;
  }

  static __device__ u32 first_column(const Role& role, const StateRequest& request, u32 vector) {
    const u32 key_head = role.tile().begin;
    if (vector < kValue) return key_head * (vector == kQuery ? Op::kQueryPitch : Op::kKeyPitch);
    const u32 pitch = vector == kValue ? Op::kValuePitch : Op::kGatePitch;
    return key_head * pitch + request.share * Op::kValueSize;
  }

  // The convolution has all heads' queries, then their keys, and then their values.
  static __device__ u32 first_channel(const Role& role, const StateRequest& request, u32 vector) {
    const u32 own = vector < kValue ? role.tile().begin : head_of(role, request);
    return vector * Op::kKeyHeads * Op::kKeySize + own * size_of(vector);
  }

  static __device__ Stored* state_in(const Role& role, const StateRequest& request, int block) {
    return role.operand<Stored>(Op::state, block) +
           head_of(role, request) * DeltaRule<Op>::kElements;
  }

  // A lane without a column of its own repeats the last, down to its stores.
  static __device__ u32 column_of(const Worker& worker, u32 i) {
    return min(64 * i + worker.warp % 2 * 32 + worker.lane, size_of(worker.warp / 2) - 1);
  }

  // The dispatcher runs this.

  static __device__ void prefetch(Dispatcher& dispatcher, const StateRequest& request) {
    constexpr u32 kPart = DeltaRule<Op>::kElements / 8;
    const u32 lane = dispatcher.lane;
    const Stored* state = state_in(dispatcher, request, request.start_block);
    if (ptx::elect_one()) {
#pragma unroll
      for (u32 i = 0; i < 8; ++i) ptx::prefetch_l2(state + i * kPart, kPart * sizeof(Stored));
    }
    __syncwarp();
#pragma unroll 1
    for (u32 vector = kQuery; vector < kGate; ++vector) {
      const u32 column = min(4 * lane, size_of(vector) - 1);
      Convolution<Op>::prefetch(dispatcher, request,
                                first_channel(dispatcher, request, vector) + column);
    }
    const u32 head = head_of(dispatcher, request);
    const u32 column = min(4 * lane, Op::kValueSize - 1);
    ptx::prefetch_l2(dispatcher.operand<typename Op::NormDtype>(Op::norm, column));
    ptx::prefetch_l2(dispatcher.operand<typename Op::DecayLogDtype>(Op::decay_log, head));
    ptx::prefetch_l2(dispatcher.operand<typename Op::DecayBiasDtype>(Op::decay_bias, head));
  }

  // The workers run the rest.

  // Lane j has these for the request's row j.
  struct Rates {
    float kept;  // This share of the state survives the token.
    float beta;
  };

  static __device__ float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }

  // This waits for the inputs of all rows, and leaves their vectors in the scratch space. The gate
  // includes the norm's weight there.
  static __device__ Rates prepare(Worker& worker, const StateRequest& request,
                                  Convolution<Op> (&convolutions)[kPerLane]) {
    // Load what does not depend on the inputs. Every warp loads all, so that one trip to L2 is
    // enough.
    const u32 vector = worker.warp / 2;
    const u32 head = head_of(worker, request);
    const float decay_log = load_element<typename Op::DecayLogDtype>(worker, Op::decay_log, head);
    const float bias = load_element<typename Op::DecayBiasDtype>(worker, Op::decay_bias, head);
    float norms[kPerLane];
#pragma unroll
    for (u32 i = 0; i < kPerLane; ++i) {
      const u32 column = column_of(worker, i);
      const u32 channel = first_channel(worker, request, min(vector, u32{kValue})) + column;
      convolutions[i].load(worker, request, channel);
      norms[i] =
          load_element<typename Op::NormDtype>(worker, Op::norm, min(column, Op::kValueSize - 1));
    }

    Half inputs[kMaxQueries][kPerLane];
    Half beta;
    Half decay;
    worker.poll([&] {
      Written written;
#pragma unroll
      for (u32 nth = 0; nth < kMaxQueries; ++nth) {
        const Half* from = worker.operand(Op::query + vector, request.row(nth)) +
                           first_column(worker, request, vector);
#pragma unroll
        for (u32 i = 0; i < kPerLane; ++i)
          written.see(inputs[nth][i] = ptx::load(from + column_of(worker, i)));
      }
      const auto load_own = [&](int operand, u32 pitch) {
        const Half* row = worker.operand(operand, request.row(worker.lane));
        return ptx::load(row + worker.tile().begin * pitch + request.share);
      };
      written.see(beta = load_own(Op::beta, Op::kBetaPitch));
      written.see(decay = load_own(Op::decay, Op::kDecayPitch));
      return written.all();
    });

#pragma unroll
    for (u32 nth = 0; nth < kMaxQueries; ++nth) {
#pragma unroll
      for (u32 i = 0; i < kPerLane; ++i) {
        const float input = ptx::widen(inputs[nth][i]);
        const float convolved = convolutions[i].convolve(nth, input);
        const float x = vector == kGate ? input : convolved;
        float y = sigmoid(x);
        if (!(Op::kIsSigmoidGated && vector == kGate)) y *= x;
        if (vector == kGate) y *= norms[i];
        worker.scratch<Scratch>().vectors[nth][vector][column_of(worker, i)] = y;
      }
    }
    const float rate = __fmul_rn(__expf(decay_log), softplus(ptx::widen(decay) + bias));
    return {__expf(-rate), sigmoid(ptx::widen(beta))};
  }

  // A warp takes a row, and applies the gated norm.
  static __device__ void write_outputs(Worker& worker, const StateRequest& request) {
#pragma unroll 1
    for (u32 nth = worker.warp; nth < request.rows; nth += kWorkerWarps) {
      const auto& vectors = worker.scratch<Scratch>().vectors[nth];
      float gated[Op::kValueSize / 32];
      float squares = 0;
#pragma unroll
      for (u32 i = 0; i < Op::kValueSize / 32; ++i) {
        const float x = vectors[kValue][worker.lane + 32 * i];
        squares = fmaf(x, x, squares);
        gated[i] = x * vectors[kGate][worker.lane + 32 * i];
      }
      const float scale = rsqrtf(fmaf(ptx::warp_sum(squares), 1.f / Op::kValueSize, Op::kEpsilon));
      Half* output = worker.operand(Op::output, request.first_row + nth) +
                     head_of(worker, request) * Op::kValueSize + worker.lane;
#pragma unroll
      for (u32 i = 0; i < Op::kValueSize / 32; ++i)
        worker.write(output + 32 * i, ptx::narrow(request.has_state() ? gated[i] * scale : 0));
    }
  }

  // The counter wraps to 0 with the last ticket, and needs no reset.
  static __device__ u32 take_ticket(const Worker& worker, const StateRequest& request) {
    if constexpr (Op::kGroupSize == 1) return 0;
    u32* counters = worker.launch.pools + worker.current().task.pool * kCounterStride;
    return atomicInc(counters + request.first_row, Op::kGroupSize - 1);
  }

  static __device__ void advance(Worker& worker, const StateRequest& request) {
    Scratch& scratch = worker.scratch<Scratch>();
    DeltaRule<Op> rule;
    rule.load(worker, state_in(worker, request, request.start_block));
    Convolution<Op> convolutions[kPerLane];
    const Rates rates = prepare(worker, request, convolutions);
    worker.sync();  // The vectors are stored, so their history has been loaded.

    // Nothing needs the ticket before the outputs are written, so its trip to L2 costs no time.
    const bool takes_ticket = worker.warp == kWorkerWarps - 1;
    const u32 ticket = takes_ticket && worker.lane == 0 ? take_ticket(worker, request) : 0;
    __syncwarp();

#pragma unroll 1
    for (u32 nth = 0; nth < request.rows; ++nth) {
      auto& vectors = scratch.vectors[nth];
      rule.respond(worker, vectors[kQuery], vectors[kKey], vectors[kValue],
                   __shfl_sync(kAllLanes, rates.kept, nth),
                   __shfl_sync(kAllLanes, rates.beta, nth));
      if (nth + 1 == request.rows) {
        worker.sync();  // Every row's output is stored.
        write_outputs(worker, request);
        // If one lane alone stored this, the compiler would trust no worker to be converged.
        if (takes_ticket) scratch.is_last = __shfl_sync(kAllLanes, ticket, 0) == Op::kGroupSize - 1;
        // The ticket is stored, and the vectors have been read. The outputs are on their way, and
        // so do not queue up behind the state.
        worker.sync();
      }
      const int block = DeltaNet::block_of(worker, nth);
      rule.update();
      if (block > kNullBlock) rule.store(worker, state_in(worker, request, block));
    }

    const u32 vector = worker.warp / 2;
    if (request.has_state() && (vector == kValue || (vector < kValue && scratch.is_last))) {
#pragma unroll
      for (u32 i = 0; i < kPerLane; ++i)
        convolutions[i].store(worker, request,
                              first_channel(worker, request, vector) + column_of(worker, i));
    }
  }
};

}  // namespace mpk
