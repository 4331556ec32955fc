// ShortConv is output_gate * (conv(input_gate * input) + bias). An item is a request, and a thread
// takes one of the tile's channels for all of its rows.
#pragma once

#include "state/convolution.cuh"

namespace mpk {

template <class Op>
struct ShortConv : StateBody<ShortConv<Op>, Op> {
  static __device__ void prefetch(Dispatcher& dispatcher, const StateRequest& request) {
    const Tile tile = dispatcher.tile();
#pragma unroll 1
    for (u32 first = tile.begin; first < tile.end; first += 4 * 32) {
      const u32 channel = min(first + 4 * dispatcher.lane, tile.end - 1);
      Convolution<Op>::prefetch(dispatcher, request, channel);
      if constexpr (Op::bias != kAbsent) ptx::prefetch_l2(dispatcher.operand(Op::bias, channel));
    }
  }

  static __device__ void advance(Worker& worker, const StateRequest& request) {
    // A spare thread reads the last channel, and writes nothing.
    const u32 own = worker.tile().begin + 32 * worker.warp + worker.lane;
    const u32 channel = min(own, worker.tile().end - 1);
    Convolution<Op> convolution;
    convolution.load(worker, request, channel);
    float bias = 0;
    if constexpr (Op::bias != kAbsent) bias = load_element<Half>(worker, Op::bias, channel);

    float inputs[kMaxQueries];
    float gates[kMaxQueries];
    worker.poll([&] {
      Written written;
#pragma unroll
      for (u32 nth = 0; nth < kMaxQueries; ++nth) {
        const auto load = [&](int operand) {
          const Half bits = ptx::load(worker.operand(operand, request.row(nth)) + channel);
          written.see(bits);
          return ptx::widen(bits);
        };
        inputs[nth] = __fmul_rn(load(Op::input_gate), load(Op::input));
        gates[nth] = load(Op::output_gate);
      }
      return written.all();
    });

    if (own != channel) return;
#pragma unroll
    for (u32 nth = 0; nth < kMaxQueries; ++nth) {
      const float y = gates[nth] * (convolution.convolve(nth, inputs[nth]) + bias);
      const Half output = ptx::narrow(request.has_state() ? y : 0);
      if (nth < request.rows)
        worker.write(worker.operand(Op::output, request.row(nth)) + channel, output);
    }
    if (request.has_state()) convolution.store(worker, request, channel);
  }
};

}  // namespace mpk
