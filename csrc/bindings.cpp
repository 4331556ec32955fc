// vllm_mpk._C: the layouts of program.h as NumPy dtypes, and the verifier.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "program.h"
#include "verify.h"

namespace py = pybind11;
using namespace mpk;

template <int kRows>
py::dtype launch_dtype() {
  using Adjustments = AdjustmentsOf<kRows>;
  using Step = StepOf<kRows>;
  using Speculation = SpeculationOf<kRows>;
  using Launch = LaunchOf<kRows>;
  PYBIND11_NUMPY_DTYPE(Adjustments, rows, by_row, kept_logits);
  PYBIND11_NUMPY_DTYPE(Step, token_ids, positions, lengths, slots, block_table, block_table_stride,
                       sampled, counts, block_size, rows, burst, sampling);
  PYBIND11_NUMPY_DTYPE(Speculation, query_starts, requests, is_synthetic, acceptance, history_rows,
                       tokens, counts, accepted, drafts);
  PYBIND11_NUMPY_DTYPE(Launch, tasks, queue_starts, signals, bindings, counters, epochs, pools,
                       claims, faults, end_event, end_count, counted_events, zero, step, spans,
                       peers, speculation, adjustments, adapters, tensor_maps, num_tensor_maps);
  return py::dtype::of<Launch>();
}

PYBIND11_MODULE(_C, module) {
  PYBIND11_NUMPY_DTYPE(Header, workspace_bytes, magic, sms, bodies, externals, buffers, operators,
                       tasks, events, signals, pools, rows, operand_slots, end_event,
                       counted_events);
  PYBIND11_NUMPY_DTYPE(Buffer, offset, pitch, width, element_bytes);
  PYBIND11_NUMPY_DTYPE(Operand, buffer, external, start, size);
  PYBIND11_NUMPY_DTYPE(Tile, begin, end, part, parts);
  PYBIND11_NUMPY_DTYPE(Arguments, size, scalar);
  PYBIND11_NUMPY_DTYPE(Task, tile, arguments, op, body, wait_event, wait_count, first_signal,
                       signal_count, pool);
  PYBIND11_NUMPY_DTYPE(Binding, address, strides);
  PYBIND11_NUMPY_DTYPE(Sampling, seed, temperature, top_p, min_p, top_k, budget, stops);
  PYBIND11_NUMPY_DTYPE(Adjustment, table_row, repetition, frequency, presence, biases, stops,
                       min_length);
  PYBIND11_NUMPY_DTYPE(Adapters, count, active, by_row);
  PYBIND11_NUMPY_DTYPE(Fault, wait, sm, task, event);
  PYBIND11_NUMPY_DTYPE(Span, begin_ns, end_ns, begin_cycle, end_cycle, dependency_cycles,
                       data_cycles);
  PYBIND11_NUMPY_DTYPE(Peers, offsets, arrivals, probes, rank, timeout_ticks);

  module.attr("HEADER") = py::dtype::of<Header>();
  module.attr("BUFFER") = py::dtype::of<Buffer>();
  module.attr("OPERAND") = py::dtype::of<Operand>();
  module.attr("TASK") = py::dtype::of<Task>();
  module.attr("BINDING") = py::dtype::of<Binding>();
  module.attr("FAULT") = py::dtype::of<Fault>();
  module.attr("SPAN") = py::dtype::of<Span>();
  module.attr("LAUNCH") = launch_dtype<kMaxNarrowRows>();
  module.attr("WIDE_LAUNCH") = launch_dtype<kMaxWideRows>();

  module.attr("MAGIC") = kMagic;
  module.attr("NONE") = kNone;
  module.attr("MAX_ROWS") = kMaxNarrowRows;
  module.attr("MAX_WIDE_ROWS") = kMaxWideRows;
  module.attr("TENSOR_MAP_BYTES") = sizeof(TensorMap);
  module.attr("MAX_BURST") = kMaxBurst;
  module.attr("MAX_STOPS") = kMaxStops;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_ADAPTED_ROWS") = kMaxAdaptedRows;
  module.attr("NO_ADAPTER") = kNoAdapter;
  module.attr("SENTINEL") = kSentinel;
  module.attr("COUNTER_STRIDE") = kCounterStride;
  module.attr("TICK_NANOSECONDS") = kTickNanoseconds;
  module.attr("WORKER_WARPS") = kWorkerWarps;
  module.attr("BLOCK_THREADS") = kBlockThreads;
  module.attr("EVENT_WAIT") = u32{kEventWait};
  module.attr("QUEUE_WAIT") = u32{kQueueWait};
  module.attr("RING_WAIT") = u32{kRingWait};
  module.attr("PEER_WAIT") = u32{kPeerWait};
  module.attr("WAIT_KINDS") = u32{kWaitKinds};

  module.def("verify", &verify, py::arg("code"),
             "Raise ValueError if the encoded program is malformed or could deadlock.");
}
