// The build cuts every function of csrc that holds inline PTX down to its declaration. This file
// follows the kernel, and defines those functions. The linker names any that is missing.
#pragma once

#include "ptx/clock.cuh"
#include "ptx/copy.cuh"
#include "ptx/fp8.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/shared.cuh"

namespace mpk {

using SharedArray = Shared[];
SharedArray* shared_memory_of_block() {
  return reinterpret_cast<SharedArray*>(emulator::here.shared);
}

namespace ptx {
// barrier.cuh

void Barrier::init(u32 arrivals) { emulator::init_barrier(&state, arrivals); }
void Barrier::arrive() { emulator::arrive(&state, 0); }
void Barrier::arrive_if(bool arrives) { arrives ? arrive() : void(); }
void Barrier::arrive_expect_tx(u32 bytes) { emulator::arrive(&state, bytes); }
void Barrier::track_cp_async() { emulator::track_async_copies(&state); }
bool Barrier::try_wait(u32 phase) { return emulator::try_wait(&state, phase); }
bool Barrier::test_wait(u32 phase) { return emulator::test_wait(&state, phase); }
void fence_async_proxy() {}

template <int kThreads>
void named_barrier_sync() {
  emulator::sync_threads(1, kThreads);
}

// clock.cuh

u64 nanoseconds() { return emulator::now(); }
u32 cycles() { return emulator::now(); }

// A rank reads this after each failed poll, so the warp lets the others run.
u32 nanoseconds_low() {
  if (lane() == 0) emulator::pause();
  return emulator::now();
}

// copy.cuh

// Older targets have no TMA, so a kernel for one does not link if it uses these.
#if MPK_HAS_TMA
void tma_load(void* to, const void* from, u32 bytes, Barrier& full) {
  emulator::bulk_copy(to, from, bytes, &full.state);
}

void tma_load_evict_first(void* to, const void* from, u32 bytes, Barrier& full) {
  tma_load(to, from, bytes, full);
}

void tma_prefetch_l2(const void* from, u32 bytes) {
  emulator::require(bytes % 16 == 0, "a TMA prefetch's size is not a multiple of 16");
  emulator::require_aligned(from, 16);
}
#endif

void prefetch_l2(const void* from) { *static_cast<const volatile char*>(from); }
uint4 load_evict_first(const uint4* from) { return load(from); }
uint2 load_evict_first(const uint2* from) { return load(from); }
void store_evict_first(uint4* to, uint4 value) { store(to, value); }
void store_evict_first(uint2* to, uint2 value) { store(to, value); }

void cp_async_16(u32 to, const void* from) {
  emulator::async_copy(emulator::here.shared + to, from, 16);
}

template <int kBytes>
void cp_async(const void* to, const void* from) {
  emulator::async_copy(const_cast<void*>(to), from, kBytes);
}

bool elect_one() { return __syncwarp(), lane() == 0; }

// math.cuh

constexpr Half kNaN = 0x7fff;

Half to_float16(float x) { return x != x ? kNaN : __builtin_bit_cast(Half, _Float16(x)); }

Half to_bfloat16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? kNaN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float saturate(float x, float most) { return x > most ? most : x < -most ? -most : x; }
u32 pair_of(Half first, Half second) { return first | u32{second} << 16; }

u32 each_half(auto function, auto... pairs) {
  return pair_of(function(Half(pairs)...), function(Half(pairs >> 16)...));
}

float widen(Half value) { return emulator::widen(value, kFloat16); }
float widen_float16(u16 value) { return emulator::widen(value, true); }
Half narrow(float value) { return kFloat16 ? to_float16(value) : to_bfloat16(value); }
u32 narrow_pair(float first, float second) { return pair_of(narrow(first), narrow(second)); }

Half round_up_to_float16(float value) {
  using Floats = float __attribute__((vector_size(16)));
  return value != value ? kNaN : __builtin_ia32_vcvtps2ph(Floats{value}, /*upwards*/ 2)[0];
}

u32 narrow_pair_to_float16(float first, float second) {
  return pair_of(to_float16(saturate(first, 65504)), to_float16(saturate(second, 65504)));
}

u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  return each_half([](auto... x) { return narrow(fmaf(widen(x)...)); }, a, b, c);
}

u32 and_or(u32 a, u32 mask, u32 b) { return a & mask | b; }
u32 flip_if(bool flips, u32 a, u32 bits) { return flips ? a ^ bits : a; }
u32 absolute_pair(u32 pair) { return pair & 0x7fff7fff; }
float exp2(float value) { return value < -126 ? 0 : exp2f(value); }

u32 permute_with_signs(u32 low, u32 high, u32 selectors) {
  u32 result = __byte_perm(low, high, selectors);
  for (int i = 0; i < 4; ++i) {
    const u32 byte = 0xffu << 8 * i;
    if (selectors >> 4 * i & 8) result = result >> 8 * i & 0x80 ? result | byte : result & ~byte;
  }
  return result;
}

#if MPK_SM >= 90
u32 multiply_pairs(u32 a, u32 b) {
  return each_half([](Half a, Half b) { return narrow(widen(a) * widen(b)); }, a, b);
}

u32 add_halves_from_zero(u32 a, u32 b) {
  return each_half([](Half a, Half b) { return max(short(a + b), 0); }, a, b);
}

u32 max_halves(u32 a, u32 b) { return pair_of(max(Half(a), Half(b)), max(a, b) >> 16); }
u32 min_halves(u32 a, u32 b) { return pair_of(min(Half(a), Half(b)), min(a, b) >> 16); }
#else
u32 max_magnitudes(u32 a, u32 b) {
  const auto larger = [](Half a, Half b) { return widen(a) > widen(b) ? a : b; };
  return each_half([&](auto... x) { return ((widen(x) != widen(x)) || ...) ? kNaN : larger(x...); },
                   a, b);
}
#endif

// fp8.cuh

#if MPK_SM >= 89
// In a float16's fields, an e4m3 value is 2^8 times too small.
float from_fp8(unsigned char value) {
  if ((value & 0x7f) == 0x7f) return emulator::widen(kNaN, true);
  return emulator::widen((value & 0x80) << 8 | (value & 0x7f) << 7, true) * 256;
}

uint2 fp8_to_float16_pairs(u32 bytes) {
  const auto nth = [&](int i) { return to_float16(from_fp8(bytes >> 8 * i)); };
  return {pair_of(nth(0), nth(1)), pair_of(nth(2), nth(3))};
}

unsigned char narrow_to_fp8(float value) {
  if (value != value) return 0x7f;
  const float magnitude = saturate(fabsf(value), 448);
  const int exponent = ilogbf(fmaxf(magnitude, 0x1p-6f));
  const int eighths = rintf(ldexpf(magnitude, 3 - exponent));
  return (__float_as_uint(value) >> 24 & 0x80) | (8 * (exponent + 6) + eighths);
}
#else
u32 multiply_float16_pairs(u32 a, u32 b) {
  return each_half([](auto... x) { return to_float16((widen_float16(x) * ...)); }, a, b);
}
#endif

// memory.cuh

template <class T>
T load(const T* from) {
  emulator::require_aligned(from, sizeof(T));
  return *from;
}

template <class T>
void store(T* to, T value) {
  emulator::require_aligned(to, sizeof(T));
  *to = value;
  emulator::progress();
}

u32 load_acquire(const u32* counter) { return emulator::poll(), load(counter); }
void increment_release(u32* counter) { store(counter, *counter + 1); }
uint4 load_system(const uint4* from) { return load(from); }
void store_system(u16* to, u16 value) { store(to, value); }
void store_system(uint4* to, uint4 value) { store(to, value); }
u32 load_acquire_system(const u32* flag) { return load(flag); }
void store_release_system(u32* flag, u32 value) { store(flag, value); }
template <u32 kOffset>
void store_to_host(void* base, uint4 value) {
  store(static_cast<uint4*>(base) + kOffset / sizeof(uint4), value);
}

// mma.cuh

template <bool kInFloat16>
void mma(float (&acc)[4], uint4 a, u32 b0, u32 b1) {
  emulator::mma(acc, &a.x, b0, b1, kInFloat16);
}

u32 movmatrix_transpose(u32 pair) { return emulator::transpose(pair); }

uint4 ldmatrix(const void* from) {
  uint4 matrices;
  emulator::load_matrices(&matrices.x, from, false);
  return matrices;
}

uint4 ldmatrix_transposed(const void* from) {
  uint4 matrices;
  emulator::load_matrices(&matrices.x, from, true);
  return matrices;
}

// wgmma.cuh

const emulator::Matrix& matrix_of(const TensorMap* map) {
  emulator::require_aligned(map, 64);
  return *reinterpret_cast<const emulator::Matrix*>(map);
}

void tma_load_box(void* to, const TensorMap* map, u32 x, u32 y, Barrier& full) {
  emulator::box_copy(static_cast<char*>(to), matrix_of(map), 2, {x, y}, &full.state);
}

void tma_load_expert_box(void* to, const TensorMap* map, u32 x, u32 run, u32 expert,
                         Barrier& full) {
  emulator::box_copy(static_cast<char*>(to), matrix_of(map), 4, {x, 0, run, expert}, &full.state);
}

void cp_async_16_or_zeros(void* to, const void* from, bool exists) {
  static constexpr uint4 kZeros{};
  emulator::async_copy(to, exists ? from : &kZeros, 16);
}

void tma_load_box_evict_first(void* to, const TensorMap* map, u32 x, u32 y, Barrier& full) {
  tma_load_box(to, map, x, y, full);
}

void prefetch_tensor_map(const TensorMap* map) { load(map->opaque); }
void acquire_tensor_map(const TensorMap* map) { load(map->opaque); }
void fence_async_proxy_global() {}

template <u32 kN>
void wgmma(float* acc, u64 a, u64 b) {
  emulator::wgmma(acc, kN, nullptr, a, b, kFloat16);
}

template <u32 kN>
void wgmma(float* acc, uint4 a, u64 b) {
  emulator::wgmma(acc, kN, &a.x, 0, b, kFloat16);
}

void wgmma_begin() {}
void wgmma_finish() { emulator::wait_for_wgmmas(); }
void pin(float&) {}
void pin(uint4&) {}
u32 sign_extend_bytes(u32 two) { return pair_of((signed char)two, (signed char)(two >> 8)); }

// registers.cuh

u32 lane() { return threadIdx.x % 32; }
void trap() { __trap(); }

template <int kCount>
void grow_registers() {}

template <int kCount>
void shrink_registers() {}

}  // namespace ptx
}  // namespace mpk
