// Host-side check of an encoded program. It throws std::invalid_argument naming the first flaw.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "program.h"

namespace mpk {

inline void require(bool holds, const char* flaw) {
  if (!holds) throw std::invalid_argument(std::string("invalid program: ") + flaw);
}

template <class T>
std::vector<T> take(std::string_view& bytes, u64 count) {
  require(count <= bytes.size() / sizeof(T), "it is truncated");
  std::vector<T> items(count);
  if (count) std::memcpy(items.data(), bytes.data(), count * sizeof(T));
  bytes.remove_prefix(count * sizeof(T));
  return items;
}

struct Program {
  Header header;
  std::vector<Buffer> buffers;
  std::vector<Operand> operands;
  std::vector<Task> tasks;
  std::vector<u32> queue_starts, signals;

  explicit Program(std::string_view bytes) : header(take<Header>(bytes, 1)[0]) {
    require(header.magic == kMagic, "it does not start with the magic number");
    require(header.operand_slots > 0, "its operators have no operands");
    buffers = take<Buffer>(bytes, header.buffers);
    operands = take<Operand>(bytes, u64{header.operators} * header.operand_slots);
    tasks = take<Task>(bytes, header.tasks);
    queue_starts = take<u32>(bytes, u64{header.sms} + 1);
    signals = take<u32>(bytes, header.signals);
    require(bytes.empty(), "bytes follow its end");
  }
};

inline void check_memory(const Program& program) {
  const u64 workspace = program.header.workspace_bytes;
  const u32 rows = program.header.rows;
  require(rows > 0 && rows <= kMaxWideRows, "its buffers have no rows, or too many");
  for (const Buffer& buffer : program.buffers) {
    require(buffer.element_bytes == 2 || buffer.element_bytes == 4, "unknown element size");
    require(buffer.width <= buffer.pitch, "a buffer's rows overlap");
    const u64 bytes = (buffer.pitch * (rows - 1) + buffer.width) * buffer.element_bytes;
    require(buffer.pitch <= workspace && bytes <= workspace && buffer.offset <= workspace - bytes,
            "a buffer lies outside the workspace");
  }
  for (const Operand& operand : program.operands) {
    require(operand.external == kNone || operand.external < program.header.externals,
            "an operand names no external tensor");
    if (operand.buffer == kNone) continue;
    require(operand.buffer < program.buffers.size(), "an operand names no buffer");
    require(u64{operand.start} + operand.size <= program.buffers[operand.buffer].width,
            "an operand lies outside its buffer");
  }
}

inline void check_indices(const Program& program) {
  const Header& header = program.header;
  require(header.events <= header.signals, "an event is never signalled");
  require(program.queue_starts.front() == 0 && program.queue_starts.back() == header.tasks,
          "the queues do not hold every task");
  for (u32 sm = 0; sm < header.sms; ++sm)
    require(program.queue_starts[sm] <= program.queue_starts[sm + 1], "the queues overlap");
  require(header.end_event < header.counted_events && header.counted_events <= header.events,
          "the end names no counted event");
  for (u32 event : program.signals) require(event < header.events, "a signal names no event");
  for (const Task& task : program.tasks) {
    require(task.op < header.operators && task.body < header.bodies, "a task names no operator");
    require(task.tile.begin < task.tile.end && task.tile.part < task.tile.parts, "a tile is empty");
    require(task.wait_event == kNone || task.wait_event < header.events, "a wait names no event");
    require(u64{task.first_signal} + task.signal_count <= header.signals,
            "a task's signals lie outside the list");
    const auto signals = program.signals.begin() + task.first_signal;
    require(std::is_sorted(signals, signals + task.signal_count),
            "a task's signals are out of order, which could deadlock");
  }
}

inline void send_signals(const Program& program, const Task& task, std::vector<u64>& counters) {
  for (u32 i = 0; i < task.signal_count; ++i) ++counters[program.signals[task.first_signal + i]];
}

// Counters are never reset: iteration n waits for n * wait_count. That holds only if every
// iteration adds exactly wait_count.
inline void check_counts(const Program& program) {
  std::vector<u64> totals(program.header.events);
  for (const Task& task : program.tasks) send_signals(program, task, totals);
  for (const Task& task : program.tasks)
    require(task.wait_event == kNone || task.wait_count == totals[task.wait_event],
            "a task waits for a count that its event does not end on, which could deadlock");
}

// A pool's items are all run, and its counter comes back to 0, only if each part is there once.
inline void check_pools(const Program& program) {
  require(program.header.pools <= program.header.tasks, "a pool has no task");
  std::vector<std::vector<Tile>> pools(program.header.pools);
  for (const Task& task : program.tasks) {
    if (task.pool == kNone) continue;
    require(task.pool < pools.size(), "a task names no pool");
    pools[task.pool].push_back(task.tile);
  }
  for (const std::vector<Tile>& tiles : pools) {
    std::vector<bool> seen(tiles.size());
    for (const Tile& tile : tiles) {
      require(tile.parts == tiles.size() && tile.begin == tiles[0].begin && !seen[tile.part],
              "a pool does not hold each part of one tile once");
      seen[tile.part] = true;
    }
  }
}

// Runs the queues as the kernel does. Finishing a task never blocks another, so if this order
// reaches the end, every order does.
inline void check_progress(const Program& program) {
  std::vector<u64> counters(program.header.events);
  std::vector<u32> heads(program.queue_starts.begin(), program.queue_starts.end() - 1);
  for (bool moved = true; moved;) {
    moved = false;
    for (u32 sm = 0; sm < heads.size(); ++sm)
      for (u32& head = heads[sm]; head < program.queue_starts[sm + 1]; ++head, moved = true) {
        const Task& task = program.tasks[head];
        if (task.wait_event != kNone && counters[task.wait_event] < task.wait_count) break;
        send_signals(program, task, counters);
      }
  }
  for (u32 sm = 0; sm < heads.size(); ++sm)
    if (heads[sm] < program.queue_starts[sm + 1])
      throw std::invalid_argument("invalid program: deadlock: task " + std::to_string(heads[sm]) +
                                  " on SM " + std::to_string(sm) + " waits forever for event " +
                                  std::to_string(program.tasks[heads[sm]].wait_event));
}

inline void verify(std::string_view bytes) {
  const Program program(bytes);
  check_memory(program);
  check_indices(program);
  check_counts(program);
  check_pools(program);
  check_progress(program);
}

}  // namespace mpk
