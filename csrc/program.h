// The one definition of an encoded program and of a launch. The kernel, the verifier and
// Python (through bindings.cpp) all take their layouts from here.
//
// A program is a Header followed by its arrays, in this order and without padding:
//   Buffer buffers[]  Operator operators[]  Task tasks[]  u32 queue_starts[sms + 1]  u32 signals[]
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
constexpr int kMaxRows = 32;  // a lane of a scheduler warp holds each
constexpr int kMaxOperands = 10;
constexpr int kMaxBurst = 16;
constexpr int kMaxStops = 9;
constexpr int kMaxRanks = 8;
constexpr u16 kSentinel = 0xffff;   // This sentinel fills polled buffers between iterations.
constexpr int kCounterStride = 32;  // one event a cache line, so that polls do not collide

constexpr int kWorkerWarps = 8;
constexpr int kBlockThreads = (kWorkerWarps + 4) * 32;  // roles come in groups of four warps
constexpr int kSharedBytes = 227 * 1024;

struct Header {
  u64 workspace_bytes;
  u32 magic, sms, bodies, externals, buffers, operators, tasks, events, signals, pools;
  u32 end_event;       // every task precedes it
  u32 counted_events;  // they come first; the waiters of the rest poll their inputs instead
};

// kMaxRows rows of activations in the workspace.
struct Buffer {
  u64 offset;
  u64 pitch;  // elements from row to row
  u32 width, element_bytes;
};

// Columns of a buffer, or rows of an external tensor (a weight or a KV cache).
struct Operand {
  u32 buffer, external;  // at most one is not kNone
  u32 start, size;
};

struct Operator {
  Operand operands[kMaxOperands];
};

// A task's share of its operator: outputs [begin, end), and one of `parts` shares of the work on
// them that is known only at run time.
struct Tile {
  u32 begin, end, part, parts;
};

// Constants that a body reads at run time, so that operators can share its code.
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
  u32 wait_event, wait_count;  // kNone and 0 for a task that can start at once
  u32 first_signal, signal_count;
  u32 pool;  // the counter that the parts of its tile claim items from, or kNone
};

// An operand's place in device memory. Strides are in elements.
struct Binding {
  u64 address;
  i64 strides[3];
};

// One row's settings. A temperature of 0 is greedy, a top_k of 0 is off, and unused stops are -1.
struct Sampling {
  i64 seed;
  float temperature, top_p, min_p;
  u32 top_k;
  u32 budget;  // the most tokens to decode
  int stops[kMaxStops];
};

// The engine's description of one decode step. A row whose slot is negative is padding.
struct Step {
  DevicePointer<const int> token_ids;
  DevicePointer<const i64> positions;
  DevicePointer<const int> lengths;  // with the new token
  DevicePointer<const i64> slots;
  DevicePointer<const int> block_table;
  i64 block_table_stride;
  DevicePointer<i64> sampled;  // out: [rows][burst]
  DevicePointer<int> counts;   // out: [rows], how many of those are tokens
  u32 block_size, rows;
  u32 burst;  // iterations to decode and sample; 0 for one iteration that ends at the logits
  Sampling sampling[kMaxRows];
};

enum Wait : u32 { kNoWait, kEventWait, kQueueWait, kRingWait, kPeerWait };

// Left in host memory by a wait that ran out, just before the kernel traps. A peer wait gives the
// rank in place of an event.
struct Fault {
  u32 wait, sm, task, event;
};

// One worker warp's time in one task, as the traced kernel records it.
struct Span {
  u64 begin_ns, end_ns;
  u32 begin_cycle, end_cycle;
  u32 dependency_cycles;  // waiting for the task to start, and for its inputs
  u32 data_cycles;        // waiting for weights or KV to land in the ring
};

constexpr u32 kTickNanoseconds = 1 << 24;  // Ranks time their waits in ticks of about 17 ms.

// The ranks of a tensor-parallel model map each other's workspaces, which are laid out alike.
struct Peers {
  i64 offsets[kMaxRanks];       // bytes from a place in this rank's to the same in each rank's
  DevicePointer<u32> arrivals;  // [kMaxRanks][kCounterStride], the iteration that each has come to
  DevicePointer<u32> probes;    // [kMaxRanks][kCounterStride], 1 once each one's probe has arrived
  u32 rank;
  u32 timeout_ticks;  // how long a peer may be late
};

struct Launch {
  DevicePointer<const Task> tasks;
  DevicePointer<const u32> queue_starts;
  DevicePointer<const u32> signals;
  DevicePointer<const Binding> bindings;  // [operators][kMaxOperands]
  DevicePointer<u32> counters;            // [counted_events][kCounterStride]
  DevicePointer<u32> epochs;              // [sms], iterations finished so far
  DevicePointer<u32> pools;               // [pools][kCounterStride], 0 between iterations
  DevicePointer<u64> claims;              // items claimed so far, then experts chosen so far
  DevicePointer<Fault> fault;
  u32 end_event, end_count, counted_events;
  u32 zero;  // which the compiler cannot know, so a dependence through it stays
  Step step;
  DevicePointer<Span> spans;  // [tasks][kWorkerWarps], for the traced kernel only
  Peers peers;
};

}  // namespace mpk
