// A body is the CUDA code of one operator: a `template <class Op> struct` with up to four static
// functions, each of which runs on its own kind of warp.
//
//     dispatch(Dispatcher&)   cuts the task into items, if they are known only at run time
//     load(Loader&)           fills ring stages; it must also take a Prefetcher&
//     feed(Feeder&)           starts the task in a wide kernel, and streams any activations
//     run(Worker&)            consumes those stages in the same order, and writes the output
//
// `Op` is generated from the operator's Python class, and holds its constants and operand ids.
#pragma once

#include "runtime/dispatcher.cuh"
#include "runtime/feeder.cuh"
#include "runtime/loader.cuh"
#include "runtime/worker.cuh"

namespace mpk {

// A body inherits these if it has no items, or streams nothing through the ring.
struct Body {
  static __device__ void dispatch(Dispatcher&) {}
  static __device__ void load(Role&) {}
  static __device__ void feed(Feeder& feeder) { feeder.start_task(); }
};

}  // namespace mpk
