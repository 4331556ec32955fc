// A group is consecutive rows of one request that share their items, and so one read of its KV.
// Only rows whose pasts are cut alike share a group, so a row's bits do not depend on its siblings.
#pragma once

#include "attention/splits.cuh"
#include "runtime/role.cuh"

namespace mpk {

// These are the groups in one block of 32 rows, which none straddles. The whole warp must construct
// this, and a lane judges each row.
template <class Op>
class RowGroups {
 public:
  __device__ RowGroups(const Role& role, u32 block_start) {
    const bool exists = block_start + role.lane < role.rows();
    const u32 row = min(block_start + role.lane, role.rows() - 1);
    const u32 past = role.shared.rows[row].past;
    const bool continues = role.shared.siblings[row].earlier > 0 && is_cut_like_previous(past);
    const u32 run_starts = __ballot_sync(kAllLanes, !continues) | kWideSteps;
    const bool is_first = (row - last_up_to(run_starts, row)) % most_rows(role, past, exists) == 0;
    firsts = __ballot_sync(kAllLanes, is_first || !exists);
  }

  __device__ u32 first_row(u32 row) const { return last_up_to(firsts, row); }

  __device__ u32 size(u32 first_row) const {
    const u32 later = firsts >> lane_of_row(first_row) >> 1;
    return later ? __ffs(later) : 32 - lane_of_row(first_row);
  }

 private:
  u32 firsts;  // Bit i is set if the block's row i begins a group, or lies past the batch.

  // An SM takes a group's queries a few at a time. So while SMs would be idle, groups are only as
  // large as it takes to give each SM one item. The SMs then read the same KV side by side.
  static __device__ u32 most_rows(const Role& role, u32 past, bool exists) {
    const u32 splits = exists ? Splits<Op>(past).count : 0;
    const u32 rows = ceil_div(__reduce_add_sync(kAllLanes, splits), role.tile().parts);
    return min(1 << (32 - __clz(rows - 1)), Op::kGroupRows);  // A power of two divides evenly.
  }

  static __device__ u32 last_up_to(u32 bits, u32 row) {
    return row - __clz(bits << (31 - lane_of_row(row)));
  }

  static __device__ bool is_cut_like_previous(u32 past) {
    const Splits<Op> own(past);
    const Splits<Op> previous(past - 1);
    return own.begin(past) == own.begin(past - 1) && own.count == previous.count &&
           (own.count == 1 || own.length == previous.length);
  }
};

// The KV cache lacks this many of the siblings that precede a group's first row.
template <class Op>
__device__ u32 uncached_siblings(const Role& role, u32 row) {
  return Op::kFollowsStore ? 0 : role.shared.siblings[row].earlier;
}

// The group that begins at this row reads so many positions from the KV cache.
template <class Op>
__device__ u32 cached_length(const Role& role, u32 row) {
  return role.shared.rows[row].past - uncached_siblings<Op>(role, row);
}

// A row sees no position from this one on. If it sees its later siblings, its own is before it.
template <class Op>
__device__ u32 visible_end(const Role& role, u32 row) {
  const u32 past = role.shared.rows[row].past;
  return Op::kSeesLaterQueries ? past + 1 + role.shared.siblings[row].later : past;
}

}  // namespace mpk
