// This is the one definition of an encoded program and of a launch. The kernel, the verifier and
// Python (through bindings.cpp) all take their layouts from here.
//
// A program is a Header followed by its arrays, in this order and without padding:
//
//     Buffer  buffers[buffers]
//     Operand operands[operators][operand_slots]
//     Task    tasks[tasks]
//     u32     queue_starts[sms + 1]
//     u32     signals[signals]
#pragma once

namespace mpk {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#ifdef __CUDACC__
template <class T>
using DevicePointer = T*;
#else
template <class T>
using DevicePointer = u64;
#endif

constexpr u32 kMagic = 0x314b504d;  // "MPK1"
constexpr u32 kNone = 0xffffffff;
// A row is a token. A program for wide steps takes more of them than the others.
constexpr int kMaxNarrowRows = 32;
constexpr int kMaxWideRows = 128;
constexpr int kMaxBurst = 16;
constexpr int kMaxStops = 9;
constexpr int kMaxRanks = 8;
constexpr int kMaxAdaptedRows = 32;  // A step with LoRA adapters has no more.
constexpr u16 kNoAdapter = 0xffff;
constexpr u16 kSentinel = 0xffff;   // It fills polled buffers between iterations.
constexpr int kCounterStride = 32;  // Each counter has a cache line, so polls do not collide.

constexpr int kWorkerWarps = 8;
constexpr int kBlockThreads = (kWorkerWarps + 4) * 32;  // Registers are set for four warps at once.

struct Header {
  u64 workspace_bytes;
  u32 magic, sms, bodies, externals, buffers, operators, tasks, events, signals, pools;
  u32 rows;            // Every buffer has this many.
  u32 operand_slots;   // Every operator has as many as the body with the most operands.
  u32 end_event;       // Every task precedes this event.
  u32 counted_events;  // These come first. The waiters of the rest poll their inputs instead.
};

// A buffer holds rows of activations, in the workspace.
struct Buffer {
  u64 offset;
  u64 pitch;  // Rows are this many elements apart.
  u32 width, element_bytes;
};

// An operand is columns of a buffer, or rows of an external tensor (a weight or a KV cache).
struct Operand {
  u32 buffer, external;  // At most one is not kNone.
  u32 start, size;
};

// A task makes outputs [begin, end) of its operator. If the work on them is known only at run time,
// it does one of `parts` shares of that work.
struct Tile {
  u32 begin, end, part, parts;
};

// A body reads these constants at run time, so that operators can share its code.
struct Arguments {
  u32 size;
  float scalar;
};

// An event fires once all `wait_count` tasks that signal it have finished. A task's signals are in
// ascending order.
struct Task {
  Tile tile;
  Arguments arguments;
  u32 op, body;
  u32 wait_event, wait_count;  // They are kNone and 0 for a task that can start at once.
  u32 first_signal, signal_count;
  u32 pool;  // The parts of its tile claim items from this counter, unless it is kNone.
};

// A binding is an operand's place in device memory. Strides are in elements.
struct Binding {
  u64 address;
  i64 strides[3];
};

// The driver encodes this, for TMA. An operand that is read in boxes is bound to its map.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// These are one row's settings. A temperature of 0 is greedy, and a top_k of 0 is off.
struct Sampling {
  i64 seed;
  float temperature, top_p, min_p;
  u32 top_k;
  u32 budget;            // The row decodes at most this many tokens.
  int stops[kMaxStops];  // Unused ones are -1.
};

// These turn a row's logits into the scores that it samples (see sampling/adjust.cuh).
struct Adjustment {
  u32 table_row;  // The request has this row of the engine's tables.
  float repetition, frequency, presence;
  u16 biases, stops;  // Its lists in those tables are this long.
  u32 min_length;     // The stop tokens are masked while it has fewer tokens, with its prompt.
};

template <int kRows>
struct AdjustmentsOf {
  u32 rows[kRows / 32];  // Bit i is set if row i has one.
  Adjustment by_row[kRows];
  DevicePointer<u16> kept_logits;  // Unless it is null, it gets [rows][burst][padded vocabulary].
};

// An adapter is known by its slot in the engine's memory (see ops/lora.cuh).
struct Adapters {
  u32 count;
  u16 active[kMaxAdaptedRows];  // The first `count` are the adapters that some row has.
  u16 by_row[kMaxAdaptedRows];  // A row without one has kNoAdapter.
};

// The engine describes one decode step with this. A row whose slot is negative is padding. Lengths
// and the block table are by request, and the rest is by row.
template <int kRows>
struct StepOf {
  DevicePointer<const int> token_ids;
  DevicePointer<const i64> positions;
  DevicePointer<const int> lengths;  // They count the new tokens.
  DevicePointer<const i64> slots;
  DevicePointer<const int> block_table;
  i64 block_table_stride;
  DevicePointer<i64> sampled;  // The kernel writes tokens here, as [rows][burst].
  DevicePointer<int> counts;   // It writes here how many tokens each row got.
  u32 block_size, rows;
  u32 burst;  // It samples this many iterations. With 0, one iteration ends at the logits.
  Sampling sampling[kRows];
};

// A step has this too if a request may have several rows. In whole rounds, Step::burst counts the
// rounds, and Step::sampled gets each row's own draw.
template <int kRows>
struct SpeculationOf {
  DevicePointer<const int> query_starts;  // Request i has rows from entry i up to entry i + 1.
  u32 requests;
  // The rest is for whole rounds.
  u32 is_synthetic;
  float acceptance[kMaxNarrowRows];  // Synthetic acceptance takes draft j at this rate.
  u32 history_rows[kRows / 2];       // Each request has this row of the token history.
  DevicePointer<i64> tokens;         // [requests][rounds * (drafts + 1)], packed
  DevicePointer<int> counts;         // [requests]
  DevicePointer<int> accepted;       // [requests][rounds], -1 if the request had stopped
  DevicePointer<i64> drafts;         // [requests][drafts], for the next step
};

enum Wait : u32 { kNoWait, kEventWait, kQueueWait, kRingWait, kPeerWait, kWaitKinds };

// A wait that runs out leaves this in host memory, just before the kernel traps. A peer wait gives
// the rank in place of an event.
struct Fault {
  u32 wait, sm, task, event;
};

// The traced kernel records this for each worker warp in each task.
struct Span {
  u64 begin_ns, end_ns;
  u32 begin_cycle, end_cycle;
  u32 dependency_cycles;  // It waited this long for the task to start, and for its inputs.
  u32 data_cycles;        // It waited this long for weights or KV to land in the ring.
};

constexpr u32 kTickNanoseconds = 1 << 24;  // Ranks time their waits in ticks of about 17 ms.

// The ranks of a tensor-parallel model map each other's workspaces, which are laid out alike.
struct Peers {
  i64 offsets[kMaxRanks];       // Each rank's workspace is this many bytes from ours.
  DevicePointer<u32> arrivals;  // [kMaxRanks][kCounterStride], each rank's iteration
  DevicePointer<u32> probes;    // [kMaxRanks][kCounterStride], 1 once each one's probe has arrived
  u32 rank;
  u32 timeout_ticks;  // A peer may be this late.
};

template <int kRows>
struct LaunchOf {
  DevicePointer<const Task> tasks;
  DevicePointer<const u32> queue_starts;
  DevicePointer<const u32> signals;
  DevicePointer<const Binding> bindings;  // [operators][operand_slots]
  DevicePointer<u32> counters;            // [counted_events][kCounterStride]
  DevicePointer<u32> epochs;              // [sms], iterations finished so far
  DevicePointer<u32> pools;               // [pools][kCounterStride], 0 between iterations
  DevicePointer<u64> claims;              // items claimed so far, then experts chosen so far
  DevicePointer<Fault> faults;            // [kWaitKinds]
  u32 end_event, end_count, counted_events;
  u32 zero;  // The compiler cannot know that it is 0, so a dependence through it stays.
  StepOf<kRows> step;
  DevicePointer<Span> spans;  // [tasks][kWorkerWarps], for the traced kernel only
  Peers peers;
  SpeculationOf<kRows> speculation;
  AdjustmentsOf<kRows> adjustments;
  Adapters adapters;
  DevicePointer<const TensorMap> tensor_maps;
  u32 num_tensor_maps;
};
static_assert(sizeof(LaunchOf<kMaxNarrowRows>) <= 4096, "longer parameters make a launch slower");
static_assert(sizeof(LaunchOf<kMaxWideRows>) <= 32764, "a kernel's parameters hold no more");

#ifdef __CUDACC__
#ifdef MPK_WIDE
constexpr bool kWideSteps = true;
#else
constexpr bool kWideSteps = false;
#endif
constexpr int kMaxRows = kWideSteps ? kMaxWideRows : kMaxNarrowRows;
constexpr int kMaxSpeculating = kMaxRows / 2;  // A request with a draft has at least two rows.
using Step = StepOf<kMaxRows>;
using Speculation = SpeculationOf<kMaxRows>;
using Launch = LaunchOf<kMaxRows>;
#endif

}  // namespace mpk
