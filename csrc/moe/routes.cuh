// In a wide step, Route gives each row an entry for every expert, and WideExperts reads those.
#pragma once

#include "ptx/memory.cuh"

namespace mpk {

struct RouteEntry {
  float place = -1;  // It is 0 for the row's best expert, and negative for one that is not chosen.
  float weight = 0;

  __device__ bool is_chosen() const { return place >= 0; }

  static __device__ RouteEntry load(const float* row, u32 expert) {
    const u64 bits = ptx::load(reinterpret_cast<const u64*>(row) + expert);
    return {__uint_as_float(bits), __uint_as_float(bits >> 32)};
  }

  __device__ void store(float* row, u32 expert) const {
    const u64 bits = u64{__float_as_uint(weight)} << 32 | __float_as_uint(place);
    ptx::store(reinterpret_cast<u64*>(row) + expert, bits);
  }
};

}  // namespace mpk
