// These are the A fragments of a grouped GEMM. Its MMA rows are an item's choices, so each is
// gathered from the row that made the choice. gemm/fragments.cuh shows the layout.
#pragma once

#include "gemm/fragments.cuh"

namespace mpk {

template <class Op>
struct ChoiceFragments : Fragments<Op> {
  using Base = Fragments<Op>;
  using Base::lane_k, Base::load, Base::values, Base::vectors_in, Base::worker;

  // A lone row leaves the other MMA rows free, and is the input of all its gate-up items. So MMA
  // row m holds its k-block m, and one fetch serves the whole task.
  const bool is_lone =
      kRowLimit == 8 && worker.rows() == 1 && worker.has(Op::up_weight) && this->num_k_blocks <= 8;
  u32 num_choices = 0;

  // This issues the loads of a k-block, for the choices from `first_m` on, and does not wait. They
  // may find sentinels.
  __device__ void fetch(u32 k_block, u32 first_m) {
    if (is_lone) k_block = worker.lane / 4;
    if (this->is_normed)
      load(this->norm, vector_at(worker.operand(Op::norm), k_block), vectors_in(k_block));
    fetch_values(k_block, first_m);
  }

  // This fetches the k-block again until no sentinel is left.
  __device__ void await(u32 k_block, u32 first_m) {
    if (is_lone) k_block = worker.lane / 4;
    worker.poll([&] {
      const bool is_written = this->written().all();
      if (!is_written) fetch_values(k_block, first_m);
      return is_written;
    });
  }

 private:
  __device__ const uint4* vector_at(const Half* row, u32 k_block) const {
    return reinterpret_cast<const uint4*>(row + k_block * BLOCK_K + lane_k);
  }

  // The down GEMM has an input for each of a row's choices.
  __device__ void fetch_values(u32 k_block, u32 first_m) {
    const u32 top_k_stride = worker.has(Op::up_weight) ? 0 : this->k;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const u32 m = is_lone ? 0 : first_m + worker.lane / 4 + 8 * i;
      if (m >= num_choices) continue;
      const Choice choice = worker.choices()[m];
      const Half* row = worker.operand(Op::input, choice.row) + choice.top_k_index * top_k_stride;
      load(values[i], vector_at(row, k_block), vectors_in(k_block));
    }
  }
};

}  // namespace mpk
