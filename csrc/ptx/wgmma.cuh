// These functions wrap Hopper's warpgroup MMA, and the tiled TMA copies that lay out its operands.
//
// A box is up to 256 rows of 128 bytes of a matrix. In shared memory it starts on 1,024 bytes, and
// is swizzled: the 16-byte pieces of row r are permuted, so that eight rows use all the banks.
//
//     piece      0  1  2  3  4  5  6  7
//     row 0      0  1  2  3  4  5  6  7        Piece p of row r lies at place p ^ (r % 8).
//     row 1      1  0  3  2  5  4  7  6
//     row 2      2  3  0  1  6  7  4  5
#pragma once

#include "ptx/copy.cuh"
#include "ptx/math.cuh"

namespace mpk {

constexpr u32 kBoxRowBytes = 128;
constexpr u32 kSwizzleBytes = 8 * kBoxRowBytes;  // The pattern repeats after this.
constexpr u32 WGMMA_M = 64;
constexpr u32 WGMMA_K = 16;

namespace ptx {

// A tensor map describes a matrix of bytes, and the height of its boxes. A box starts at byte x of
// row y. What lies outside the matrix arrives as zeros, and counts towards the barrier's bytes.

__device__ inline void tma_load_box(void* to, const TensorMap* map, u32 x, u32 y, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(map), "r"(x), "r"(y), "r"(full.address())
      : "memory");
}

__device__ inline void tma_load_box_evict_first(void* to, const TensorMap* map, u32 x, u32 y,
                                                Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(map), "r"(x), "r"(y), "r"(full.address()), "l"(evict_first())
      : "memory");
}

// The map of experts' weights has the axes [expert][run][row in the run][byte], and a box has whole
// runs.
__device__ inline void tma_load_expert_box(void* to, const TensorMap* map, u32 x, u32 run,
                                           u32 expert, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(map), "r"(x), "r"(0), "r"(run), "r"(expert), "r"(full.address()), "l"(evict_first())
      : "memory");
}

// One thread copies one piece of a box, past L1, or fills it with zeros.
__device__ inline void cp_async_16_or_zeros(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

__device__ inline void prefetch_tensor_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// TMA caches tensor maps. After this it sees the one that the host last wrote here.
__device__ inline void acquire_tensor_map(const TensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

// This fence orders the ordinary stores to global memory that this thread has acquired before its
// later TMA copies.
__device__ inline void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A descriptor tells a wgmma where 16 columns of a box lie, given the first one's place in row 0.
__device__ inline u64 describe_box(const void* first) {
  constexpr u64 kUnusedOffset = 1;
  constexpr u64 kSwizzleOf128Bytes = 1;
  return shared_address(first) % (1 << 18) / 16 | kUnusedOffset << 16 |
         u64{kSwizzleBytes / 16} << 32 | kSwizzleOf128Bytes << 62;
}

// Four warps compute acc += A * B^T, where A has 64 rows, and B has kN rows in a box. Warp w of the
// four has A's rows from 16 w on. It holds kN / 8 accumulators of ptx::mma's layout, and any A in
// registers has that layout too.
//
// They run asynchronously: wgmma_begin() must follow the last write of their registers, and neither
// those nor their boxes may be touched again until wgmma_finish().

#define MPK_4(acc, i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define MPK_16(acc, i) MPK_4(acc, i), MPK_4(acc, i + 4), MPK_4(acc, i + 8), MPK_4(acc, i + 12)
#define MPK_N32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define MPK_N64 \
  MPK_N32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MPK_N96 \
  MPK_N64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define MPK_N128 \
  MPK_N96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MPK_WGMMA(n, operands)                                                          \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." MPK_HALF "." MPK_HALF " {" MPK_N##n \
      "}, " operands ";"

template <u32 kN>
__device__ void wgmma(float* acc, u64 a, u64 b) {
  static_assert(kN == 32 || kN == 64 || kN == 96 || kN == 128);
  if constexpr (kN == 32)
    asm volatile(MPK_WGMMA(32, "%16, %17, 1, 1, 1, 0, 0") : MPK_16(acc, 0) : "l"(a), "l"(b));
  else if constexpr (kN == 64)
    asm volatile(MPK_WGMMA(64, "%32, %33, 1, 1, 1, 0, 0")
                 : MPK_16(acc, 0), MPK_16(acc, 16)
                 : "l"(a), "l"(b));
  else if constexpr (kN == 96)
    asm volatile(MPK_WGMMA(96, "%48, %49, 1, 1, 1, 0, 0")
                 : MPK_16(acc, 0), MPK_16(acc, 16), MPK_16(acc, 32)
                 : "l"(a), "l"(b));
  else
    asm volatile(MPK_WGMMA(128, "%64, %65, 1, 1, 1, 0, 0")
                 : MPK_16(acc, 0), MPK_16(acc, 16), MPK_16(acc, 32), MPK_16(acc, 48)
                 : "l"(a), "l"(b));
}

template <u32 kN>
__device__ void wgmma(float* acc, uint4 a, u64 b) {
  static_assert(kN == 32 || kN == 64);
  if constexpr (kN == 32)
    asm volatile(MPK_WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0")
                 : MPK_16(acc, 0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
  else
    asm volatile(MPK_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0")
                 : MPK_16(acc, 0), MPK_16(acc, 16)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_finish() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// The compiler moves no other access to a pinned register past this point, and so none in among
// the wgmmas. ptxas would otherwise run those one at a time.

__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

__device__ inline void pin(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// Each of the two bytes becomes a signed 16-bit integer.
__device__ inline u32 sign_extend_bytes(u32 two_bytes) {
  asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(two_bytes));
  return two_bytes;
}

}  // namespace ptx
}  // namespace mpk
