// A row is one new token of the batch. The engine describes the rows of a burst's first iteration,
// and each SM's scheduler then advances them by one token an iteration.
//
// A request has one row, unless drafts follow its token. Its rows are then consecutive.
#pragma once

#include "ptx/memory.cuh"

namespace mpk {

constexpr u32 kMaxQueries = MPK_MAX_QUERIES;  // A request has at most this many rows.
constexpr u32 kDrafts = MPK_DRAFTS;  // Unless this is 0, an iteration is a round of speculation.

struct Row {
  i64 slot;  // The new token's key and value go to this slot of the KV cache.
  int token;
  int position;
  u32 past;  // This many positions precede it. The KV cache holds all but its siblings'.
};

// A row's siblings are the other rows of its request. An idle row has none.
struct Siblings {
  unsigned char request;
  unsigned char earlier;
  unsigned char later;

  Siblings() = default;
  __device__ Siblings(u32 request, u32 earlier, u32 later)
      : request(request), earlier(earlier), later(later) {}
};

// Each SM keeps this from one forward pass of a round to the next (see speculation/boundary.cuh).
struct Rounds {
  struct Request {
    u16 made;                // It has made this many tokens in the launch.
    unsigned char accepted;  // This round accepted so many of its drafts.
    bool is_live;            // It takes part in this round.
    bool goes_on;            // It takes part in the next.
  };

  Request requests[kMaxSpeculating];
  int tokens[kMaxRows];  // The target verifies these next: a request's last token, then its drafts.
};

// Where a lane takes a row, a warp takes a wide step in blocks of 32 rows. It calls `visit` with
// the first row of each.
template <class Visit>
__device__ void for_each_row_block(u32 rows, Visit visit, u32 block_rows = 32) {
  if constexpr (kWideSteps) {
#pragma unroll 1
    for (u32 first = 0; first < rows; first += block_rows) visit(first);
  } else {
    visit(0u);
  }
}

__device__ inline u32 block_of_row(u32 row) { return kWideSteps ? row / 32 : 0; }
__device__ inline u32 lane_of_row(u32 row) { return kWideSteps ? row % 32 : row; }

// A row is idle if it is padding or has stopped. It computes on token 0 alone, and writes no KV.
__device__ inline Row idle_row() { return {-1, 0, 0, 0}; }

__device__ inline Row initial_row(const Step& step, u32 row) {
  const Row live{step.slots[row], step.token_ids[row], static_cast<int>(step.positions[row]),
                 static_cast<u32>(max(step.lengths[row] - 1, 0))};
  return live.slot >= 0 ? live : idle_row();
}

// Rows past the last request's end get no request's index.
__device__ inline Siblings initial_siblings(const Speculation& speculation, u32 row) {
  const int* starts = speculation.query_starts;
  u32 request = 0;
  for (u32 i = 1; i <= speculation.requests; ++i) request += static_cast<u32>(starts[i]) <= row;
  if (request == speculation.requests) return {request, 0, 0};
  return {request, row - starts[request], starts[request + 1] - 1 - row};
}

// An engine marks a missing draft with a negative token, which is read as token 0.
__device__ inline Row initial_row(const Launch& launch, u32 row, Siblings siblings) {
  const Step& step = launch.step;
  if (siblings.request == launch.speculation.requests || step.slots[row] < 0) return idle_row();
  return {step.slots[row], max(step.token_ids[row], 0), static_cast<int>(step.positions[row]),
          static_cast<u32>(step.lengths[siblings.request] - 1 - siblings.later)};
}

__device__ inline i64 slot_of(const Step& step, u32 request, u32 past) {
  const i64 kv_block = step.block_table[request * step.block_table_stride + past / step.block_size];
  return kv_block * step.block_size + past % step.block_size;
}

__device__ inline bool is_stop(const Sampling& sampling, int token) {
  bool stops = false;
#pragma unroll
  for (int stop : sampling.stops) stops |= token == stop;
  return stops;
}

// The result lacks only the token, which has not been sampled yet. The block table covers a row's
// whole budget.
__device__ inline Row advanced_row(const Step& step, u32 row, const Row& previous, u32 iteration) {
  if (previous.slot < 0 || iteration >= step.sampling[row].budget) return idle_row();
  const u32 past = previous.past + 1;
  return {slot_of(step, row, past), 0, previous.position + 1, past};
}

// Each iteration samples into a column of its own, so a slow SM never finds its token overwritten.
__device__ inline Row with_sampled_token(const Step& step, u32 row, Row next, u32 iteration) {
  if (next.slot < 0) return next;
  next.token = ptx::load(step.sampled + row * step.burst + iteration - 1);
  return is_stop(step.sampling[row], next.token) ? idle_row() : next;
}

}  // namespace mpk
