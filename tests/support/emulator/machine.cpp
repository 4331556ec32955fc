// Each CUDA thread is a fiber. A warp's lanes run one after another, each up to the next
// collective, so they are as far from lockstep as CUDA allows. Time passes in rounds. In each, the
// copies that are due land, and every warp that is awake takes a turn. The seed decides the order
// of the lanes, where a turn ends, how long a warp then sleeps, and how long a copy takes.
#include "machine.h"

#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

// This saves the callee-saved registers on one stack, and takes them from another.
extern "C" void switch_stacks(void*** from, void** to);
asm(R"(.pushsection .text
switch_stacks:
  push %rbx; push %r12; push %r13; push %r14; push %r15; push %rbp
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %rbp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx
  ret
.popsection)");

extern "C" const char __ehdr_start;  // The library is loaded at this address.

namespace emulator {

Place here;

namespace {

constexpr u64 kStackBytes = 65536 + 320;  // The odd size spreads the stacks over the cache's sets.
constexpr u32 kCopyRounds = 32;           // A copy takes less than this.
constexpr u32 kTryWaitRounds = 256;       // A try_wait gives up after this.
constexpr int kSpinSeconds = 2;           // No round takes the host this long.
constexpr char kPoison = -1;              // Repeated, it is a NaN in every float format.

struct Barrier {
  long long bytes : 23;
  u64 pending : 20, arrivals : 20, phase : 1;

  static Barrier& at(u64* state) {
    require_shared(state, sizeof(u64));
    require(*state != ~0ull, "an mbarrier is not initialised");
    return *reinterpret_cast<Barrier*>(state);
  }

  void update(u32 arrived, int expected_bytes) {
    require(pending >= arrived, "an mbarrier has too many arrivals");
    pending -= arrived;
    bytes += expected_bytes;
    if (!pending && !bytes) pending = arrivals, phase ^= 1;
    progress();
  }
};

struct Copy {
  void* to;
  const void* from;
  u32 bytes;
  Barrier* barrier;  // If there is one, it gets the bytes and the arrivals.
  u32 arrivals;
};

struct Warp {
  u32 block, first_thread;
  u32 lane;         // This one runs.
  u32 stride = 1;   // The next one is this far on. It is odd, so that every lane gets its turn.
  u32 waiting = 0;  // These lanes are at the collective.
  u32 polls = 0;    // The running lane has made so many since it resumed.
  bool has_exited = false;
  u64 wakes_at = 0;
  const Barrier* awaited = nullptr;  // The warp wakes early if this leaves `awaited_phase`.
  u32 awaited_phase;
  Resolve resolve;
  int line;
  void* operands[32];
  void** stacks[32];
  std::vector<Copy> untracked[32];  // These are each lane's cp.async copies.
  u64 tracked_until[32] = {};       // Its others have all landed in this round.
};

struct Grid {
  void (*kernel)(const void*);
  const void* argument;
  u32 threads, shared_bytes;
  u64 seed;
  char* shared;
  char* stacks;
  char* stacks_end;
  std::vector<std::array<Barrier, 16>> named_barriers;
  std::vector<Warp> warps;
  std::vector<Copy> copies[kCopyRounds];  // They are filed under the round in which they land.
  u64 round = 0, last_progress = 0, last_alarm = 0;
  u32 live_warps;
  bool is_deadlocked = false;
  std::string report;
};

Grid* grid;
Warp* warp;
void** scheduler_stack;
sigjmp_buf on_failure;

u32 draw(u32 bound) {
  grid->seed = grid->seed * 6364136223846793005 + 1442695040888963407;
  return (grid->seed >> 32) * bound >> 32;
}

// Python turns each line's addresses into source lines.
void report_stack(const Warp& warp, void* code, void** frame) {
  std::string& report = grid->report;
  report += "\n" + std::to_string(warp.block) + " " + std::to_string(warp.first_thread / 32);
  const auto is_on_stack = [](void** frame) {
    return frame >= static_cast<void*>(grid->stacks) &&
           frame + 2 <= static_cast<void*>(grid->stacks_end);
  };
  for (;; code = frame[1], frame = static_cast<void**>(frame[0])) {
    report += " " + std::to_string(static_cast<char*>(code) - 1 - &__ehdr_start);
    if (!is_on_stack(frame) || !frame[1]) return;
  }
}

[[noreturn]] void fail_at(const char* message, void* code, void** frame) {
  if (!grid->is_deadlocked) {
    grid->report = message;
    if (warp) report_stack(*warp, code, frame);
  }
  siglongjmp(on_failure, 1);
}

void on_signal(int signal, siginfo_t*, void* context) {
  if (signal == SIGVTALRM && std::exchange(grid->last_alarm, grid->round) != grid->round) return;
  const greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  fail_at(signal == SIGVTALRM ? "a loop never lets another warp run" : strsignal(signal),
          reinterpret_cast<char*>(registers[REG_RIP]) + 1,
          reinterpret_cast<void**>(registers[REG_RBP]));
}

// While this lives, a crash or an endless loop fails the launch, and spares the process.
class Guard {
  static constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM};
  struct sigaction previous[NSIG];

  static void set_alarm(int seconds) {
    const itimerval timer{{seconds}, {seconds}};
    setitimer(ITIMER_VIRTUAL, &timer, nullptr);
  }

 public:
  Guard() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO;
    for (int signal : kSignals) sigaction(signal, &action, previous + signal);
    set_alarm(kSpinSeconds);
  }

  ~Guard() {
    set_alarm(0);
    for (int signal : kSignals) sigaction(signal, previous + signal, nullptr);
  }
};

void resume_lane(void*** from) {
  here.thread = warp->first_thread + warp->lane;
  warp->polls = 0;
  switch_stacks(from, warp->stacks[warp->lane]);
}

void switch_lanes() {
  const u32 from = warp->lane;
  do warp->lane = (warp->lane + warp->stride) % 32;
  while (warp->waiting >> warp->lane & 1);
  if (warp->lane != from) resume_lane(&warp->stacks[from]);
}

void sleep(u64 rounds, const Barrier* awaited = nullptr) {
  warp->wakes_at = grid->round + rounds;
  if ((warp->awaited = awaited)) warp->awaited_phase = awaited->phase;
  switch_stacks(&warp->stacks[warp->lane], scheduler_stack);
}

// A warp mostly goes on. A few sleep for long, since only one that is far behind shows a race.
void maybe_preempt(u32 one_in) {
  if (!draw(one_in)) sleep(draw(16) ? 0 : draw(128));
}

void run_lane() {
  if (here.thread < grid->threads) grid->kernel(grid->argument);
  meet(nullptr, [](void* const*) { warp->has_exited = true, --grid->live_warps, sleep(0); }, 0);
}

// A copy may overwrite its destination at any time from now on.
Copy issued(const Copy& copy) {
  require_shared(copy.to, copy.bytes);
  if (copy.bytes) static_cast<const volatile char*>(copy.from)[0];  // A bad source fails here.
  memset(copy.to, kPoison, copy.bytes);
  return copy;
}

std::vector<Copy>& due_in(u64 round) { return grid->copies[round % kCopyRounds]; }
u64 landing_round() { return grid->round + 1 + draw(kCopyRounds - 1); }

void run_round() {
  warp = nullptr;
  std::vector<Copy>& due = due_in(++grid->round);
  for (const Copy& copy : due) {
    memcpy(copy.to, copy.from, copy.bytes);
    if (copy.barrier) copy.barrier->update(copy.arrivals, -copy.bytes);
  }
  due.clear();

  const u32 count = grid->warps.size();
  for (u32 i = 0, next = draw(count); i < count; ++i, next = next + 1 < count ? next + 1 : 0) {
    warp = &grid->warps[next];
    const bool is_released = warp->awaited && warp->awaited->phase != warp->awaited_phase;
    if (warp->has_exited || (grid->round < warp->wakes_at && !is_released)) continue;
    here.block = warp->block;
    here.shared = grid->shared + u64{warp->block} * grid->shared_bytes;
    resume_lane(&scheduler_stack);
  }
  warp = nullptr;
}

// A warp that polls a counter is then left to run into its own time-out, which records a Fault.
[[noreturn]] void fail_as_deadlocked() {
  grid->report = "the grid is deadlocked";
  for (const Warp& warp : grid->warps) {
    void** saved = warp.stacks[warp.lane];
    if (!warp.has_exited) report_stack(warp, saved[6], static_cast<void**>(saved[0]));
  }
  grid->is_deadlocked = true;
  for (u32 i = 0; i < kTryWaitRounds; ++i) run_round();
  siglongjmp(on_failure, 1);
}

}  // namespace

void fail(const char* message) {
  fail_at(message, __builtin_return_address(0), *static_cast<void***>(__builtin_frame_address(0)));
}

void require_shared(const void* address, u32 bytes) {
  const u64 offset = static_cast<const char*>(address) - here.shared;
  require(offset <= grid->shared_bytes - bytes, "an address is outside shared memory");
}

void meet(void* operands, Resolve resolve, int line) {
  if (!warp->waiting) warp->resolve = resolve, warp->line = line;
  require(warp->resolve == resolve && warp->line == line,
          "a warp has diverged: its other lanes have exited, or wait at another collective");
  warp->operands[warp->lane] = operands;
  if ((warp->waiting |= 1 << warp->lane) == ~0u) {
    resolve(warp->operands);
    maybe_preempt(32);
    warp->waiting = 0;
    warp->stride = draw(32) | 1;
  }
  switch_lanes();
}

void sync_threads(u32 barrier, u32 threads) {
  u32 operands[] = {barrier, (threads ? threads : grid->threads) / 32};
  const Resolve resolve = [](void* const* lanes) {
    const u32* operands = static_cast<u32*>(lanes[0]);
    Barrier& barrier = grid->named_barriers[warp->block][operands[0]];
    if (barrier.pending == barrier.arrivals) barrier.pending = barrier.arrivals = operands[1];
    const u32 phase = barrier.phase;
    barrier.update(1, 0);
    while (barrier.phase == phase) sleep(kTryWaitRounds, &barrier);
  };
  meet(operands, resolve, barrier);
}

void pause() { sleep(draw(32)); }

// A lane may be waiting for one of its own warp.
void poll() {
  if (warp->polls++ && !grid->is_deadlocked) pause(), switch_lanes();
}

void progress() { grid->last_progress = grid->round; }

u64 now() { return grid->round; }

void init_barrier(u64* barrier, u32 arrivals) {
  require_shared(barrier, sizeof(u64));
  *reinterpret_cast<Barrier*>(barrier) = {0, arrivals, arrivals, 0};
}

void arrive(u64* barrier, u32 expected_bytes) {
  Barrier::at(barrier).update(1, expected_bytes);
  maybe_preempt(4);
}

bool try_wait(u64* state, u32 phase) {
  const Barrier& barrier = Barrier::at(state);
  if (barrier.phase == phase) sleep(kTryWaitRounds, &barrier);
  if (barrier.phase == phase) switch_lanes();
  return barrier.phase != phase;
}

bool test_wait(u64* state, u32 phase) { return Barrier::at(state).phase != phase; }

void bulk_copy(void* to, const void* from, u32 bytes, u64* barrier) {
  require(bytes % 16 == 0, "a TMA copy's size is not a multiple of 16");
  require_aligned(to, 16);
  require_aligned(from, 16);
  due_in(landing_round()).push_back(issued({to, from, bytes, &Barrier::at(barrier)}));
}

// What lies outside the matrix lands as zeros.
void box_copy(char* to, const Matrix& matrix, u32 axes, const u32 (&corner)[4], u64* barrier) {
  static constexpr char kZeros[16] = {};
  const u32 start = to - here.shared;
  require(start % 1024 == 0, "a swizzled box does not start on 1,024 bytes");
  require(axes == matrix.axes, "a copy and its tensor map differ in their axes");
  require(corner[0] % 16 == 0, "a box does not start on 16 bytes of its matrix");
  std::vector<Copy>& due = due_in(landing_round());
  for (u32 at = 0; at < 128 * matrix.box[1] * matrix.box[2] * matrix.box[3]; at += 16) {
    const u64 byte = corner[0] + at % 128;
    const char* from = matrix.first + byte;
    bool is_inside = byte < matrix.sizes[0];
    for (u64 axis = 1, rest = at / 128; axis < 4; rest /= matrix.box[axis++]) {
      const u64 index = corner[axis] + rest % matrix.box[axis];
      is_inside &= index < matrix.sizes[axis];
      from += index * matrix.strides[axis - 1];
    }
    const u32 bytes = is_inside ? std::min<u64>(16, matrix.sizes[0] - byte) : 0;
    char* piece = here.shared + swizzled(start + at);
    if (bytes) due.push_back(issued({piece, from, bytes, &Barrier::at(barrier)}));
    if (bytes < 16)
      due.push_back(issued({piece + bytes, kZeros, 16 - bytes, &Barrier::at(barrier)}));
  }
}

// The copy does not land until a barrier tracks it, however far ahead its warp has run.
void async_copy(void* to, const void* from, u32 bytes) {
  require_aligned(to, bytes);
  require_aligned(from, bytes);
  warp->untracked[warp->lane].push_back(issued({to, from, bytes}));
}

void track_async_copies(u64* state) {
  Barrier& barrier = Barrier::at(state);
  ++barrier.pending;
  u64& round = warp->tracked_until[warp->lane];
  std::vector<Copy>& due = due_in(round = std::max(round, landing_round()));
  for (const Copy& copy : std::exchange(warp->untracked[warp->lane], {})) due.push_back(copy);
  due.push_back({state, state, 0, &barrier, 1});
}

// Python calls the rest.

extern "C" u64 memory_bytes(u32 blocks, u32 threads, u32 shared_bytes) {
  return blocks * (shared_bytes + (threads + 31) / 32 * 32 * kStackBytes);
}

extern "C" Grid* start_grid(void (*kernel)(const void*), const void* argument, char* memory,
                            u32 blocks, u32 threads, u32 shared_bytes, u64 seed) {
  grid = new Grid{kernel, argument, threads, shared_bytes, seed, memory};
  char* top = grid->stacks = memory + u64{blocks} * shared_bytes;
  memset(memory, kPoison, top - memory);
  grid->named_barriers.resize(blocks);
  for (u32 block = 0; block < blocks; ++block) {
    for (u32 first = 0; first < threads; first += 32) {
      Warp& warp = grid->warps.emplace_back(Warp{block, first, draw(32)});
      for (void**& stack : warp.stacks) {
        // switch_stacks finds six registers here, and returns into run_lane, which has no caller.
        stack = reinterpret_cast<void**>(top += kStackBytes) - 8;
        memset(stack, 0, 8 * sizeof(void*));
        stack[6] = reinterpret_cast<void*>(run_lane);
      }
    }
  }
  grid->stacks_end = top;
  grid->live_warps = grid->warps.size();
  return grid;
}

// The result is null if the grid has more to do, empty if it has finished, and otherwise a report.
extern "C" const char* run_grid(Grid* started, u32 rounds, u32 deadlock_rounds) {
  grid = started;
  const Guard guard;
  if (sigsetjmp(on_failure, true)) return grid->report.c_str();
  for (u32 i = 0; i < rounds && grid->live_warps; ++i) run_round();
  if (grid->round - grid->last_progress > deadlock_rounds) fail_as_deadlocked();
  if (grid->live_warps) return nullptr;
  for (const auto& due : grid->copies) require(due.empty(), "the grid exited during a copy");
  return "";
}

extern "C" void free_grid(Grid* started) { delete started; }

}  // namespace emulator
