// The machine runs a grid on one thread of the host. builtins.h and ptx.h spell CUDA in its terms.
#pragma once

namespace emulator {

using u32 = unsigned int;
using u64 = unsigned long long;

// These describe the lane that is running.
struct Place {
  u32 thread, block;
  char* shared;
};
extern Place here;

// This ends the launch. Python gets the message, and the running lane's stack.
[[noreturn]] void fail(const char* message);

inline void require(bool holds, const char* message) {
  if (!holds) fail(message);
}

inline void require_aligned(const void* address, u64 bytes) {
  require(reinterpret_cast<u64>(address) % bytes == 0, "an address is misaligned");
}

void require_shared(const void* address, u32 bytes);

// A warp's lanes meet here, each with its own operands. The last one to come resolves them all in
// place. Lanes are at the same collective if they give the same function and line.
using Resolve = void (*)(void* const* lanes);
void meet(void* operands, Resolve resolve, int line);
void sync_threads(u32 barrier, u32 threads);

void pause();     // The warp lets the others run.
void poll();      // The warp pauses if this lane is in a loop of polls.
void progress();  // A grid is deadlocked if nothing has called this for long.
u64 now();

// An mbarrier is 64 bits of shared memory.
void init_barrier(u64* barrier, u32 arrivals);
void arrive(u64* barrier, u32 expected_bytes);
bool try_wait(u64* barrier, u32 phase);
bool test_wait(u64* barrier, u32 phase);

void bulk_copy(void* to, const void* from, u32 bytes, u64* barrier);

// An emulated tensor map describes this. Its boxes have rows of 128 bytes, which are swizzled.
struct Matrix {
  const char* first;
  u64 axes, sizes[4], strides[4], box[4];  // The innermost axis counts bytes, and has no stride.
};
void box_copy(char* to, const Matrix& matrix, u32 axes, const u32 (&corner)[4], u64* barrier);

// The swizzle of 128 bytes flips bits 4 to 6 of an address in shared memory by its bits 7 to 9.
inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

void async_copy(void* to, const void* from, u32 bytes);
void track_async_copies(u64* barrier);

// These are the collectives, from collectives.cpp.
enum Reduction { kOr, kAdd, kMin, kMax };
void sync_warp(int line);
u64 shuffle(u64 value, u32 source, int line);
u32 reduce(Reduction reduction, u32 value, int line);
bool all(bool holds, int line);
void mma(float* acc, const u32* a, u32 b0, u32 b1, bool in_float16);
// A is in `a_registers` unless that is null. The wgmma takes effect at once. Its wait then fails if
// anything has overwritten the shared memory that it read.
void wgmma(float* acc, u32 n, const u32* a_registers, u64 a, u64 b, bool in_float16);
void wait_for_wgmmas();
u32 transpose(u32 pair);
void load_matrices(u32* matrices, const void* row, bool transposed);

inline float widen(unsigned short bits, bool is_float16) {
  if (is_float16) return __builtin_bit_cast(_Float16, bits);
  return __builtin_bit_cast(float, u32{bits} << 16);
}

}  // namespace emulator
