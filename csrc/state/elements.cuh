// Recurrent state and its small weights may have any of three dtypes. Arithmetic is in fp32.
#pragma once

#include "ptx/copy.cuh"
#include "runtime/role.cuh"

namespace mpk {

// This is a float16, whatever the model's dtype is.
enum class Float16 : u16 {};

// Four neighbouring elements are read and written at once, as a Quad.
template <class T>
struct Element {
  static constexpr bool kIsFloat = sizeof(T) == sizeof(float);

  static __device__ float load(const T* from) {
    if constexpr (kIsFloat)
      return ptx::load(from);
    else
      return widen(ptx::load(reinterpret_cast<const u16*>(from)));
  }

  static __device__ void store(T* to, float value) {
    if constexpr (kIsFloat)
      ptx::store(to, value);
    else
      ptx::store(reinterpret_cast<u16*>(to), static_cast<u16>(narrow_pair(value, value)));
  }

  // The result is what `load` would find after `store`.
  static __device__ float as_stored(float value) {
    if constexpr (kIsFloat)
      return value;
    else
      return widen(narrow_pair(value, value));
  }

  static __device__ void load_quad(const T* from, float (&quad)[4]) {
    if constexpr (kIsFloat) {
      const uint4 bits = ptx::load_evict_first(reinterpret_cast<const uint4*>(from));
      quad[0] = __uint_as_float(bits.x);
      quad[1] = __uint_as_float(bits.y);
      quad[2] = __uint_as_float(bits.z);
      quad[3] = __uint_as_float(bits.w);
    } else {
      const uint2 pairs = ptx::load_evict_first(reinterpret_cast<const uint2*>(from));
      quad[0] = widen(pairs.x);
      quad[1] = widen(pairs.x >> 16);
      quad[2] = widen(pairs.y);
      quad[3] = widen(pairs.y >> 16);
    }
  }

  static __device__ void store_quad(T* to, const float (&quad)[4]) {
    if constexpr (kIsFloat) {
      const uint4 bits{__float_as_uint(quad[0]), __float_as_uint(quad[1]), __float_as_uint(quad[2]),
                       __float_as_uint(quad[3])};
      ptx::store_evict_first(reinterpret_cast<uint4*>(to), bits);
    } else {
      const uint2 pairs{narrow_pair(quad[0], quad[1]), narrow_pair(quad[2], quad[3])};
      ptx::store_evict_first(reinterpret_cast<uint2*>(to), pairs);
    }
  }

 private:
  // The argument's type picks the conversion.
  static __device__ float widen(u16 bits, Half) { return ptx::widen(bits); }
  static __device__ float widen(u16 bits, Float16) { return ptx::widen_float16(bits); }
  static __device__ u32 narrow_pair(float a, float b, Half) { return ptx::narrow_pair(a, b); }

  static __device__ u32 narrow_pair(float a, float b, Float16) {
    return ptx::narrow_pair_to_float16(a, b);
  }

  static __device__ float widen(u16 bits) { return widen(bits, T{}); }
  static __device__ u32 narrow_pair(float a, float b) { return narrow_pair(a, b, T{}); }
};

template <class T>
__device__ float load_element(const Role& role, int operand, u32 index) {
  return Element<T>::load(role.operand<T>(operand, index));
}

}  // namespace mpk
