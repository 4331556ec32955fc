// These are a warp's collectives. The layouts of the fragments are those of the PTX ISA.
#include <string.h>

#include "machine.h"

namespace emulator {
namespace {

template <class T>
struct Lanes {
  void* const* all;
  T& operator[](u32 lane) const { return *static_cast<T*>(all[lane]); }
};

// `resolve` is a lambda without captures, which gets every lane's `operands`.
template <class T, class Lambda>
T collective(T operands, int line, Lambda) {
  meet(&operands, [](void* const* all) { Lambda{}(Lanes<T>{all}); }, line);
  return operands;
}

u32 pair_of(u32 first, u32 second) { return (first & 0xffff) | second << 16; }

// A lane holds two neighbouring elements of an 8 x 8 matrix.
u32 row_of(u32 lane) { return lane / 4; }
u32 column_of(u32 lane) { return lane % 4 * 2; }

template <bool kInFloat16>
void mma_in(float* acc, const u32* a, u32 b0, u32 b1) {
  struct Fragments {
    float* acc;
    const u32* a;
    u32 b[2];
  };
  collective(Fragments{acc, a, {b0, b1}}, 0, [](auto lanes) {
    using Row = float __attribute__((vector_size(32)));
    float a[16][16];
    Row b[16], c[16];
    for (u32 lane = 0; lane < 32; ++lane) {
      const Fragments own = lanes[lane];
      const u32 row = row_of(lane), column = column_of(lane);
#pragma GCC unroll 8
      for (u32 i = 0; i < 8; ++i) {
        const u32 j = i / 2, half = i % 2;
        a[row + j % 2 * 8][column + j / 2 * 8 + half] = widen(own.a[j] >> 16 * half, kInFloat16);
        if (j >= 2) continue;
        b[column + j * 8 + half][row] = widen(own.b[j] >> 16 * half, kInFloat16);
        c[row + j * 8][column + half] = own.acc[i];
      }
    }
    for (u32 k = 0; k < 16; ++k) {
#pragma GCC unroll 16
      for (u32 m = 0; m < 16; ++m) c[m] += a[m][k] * b[k];
    }
    for (u32 lane = 0; lane < 32; ++lane) {
#pragma GCC unroll 4
      for (u32 i = 0; i < 4; ++i)
        lanes[lane].acc[i] = c[row_of(lane) + i / 2 * 8][column_of(lane) + i % 2];
    }
  });
}

}  // namespace

void sync_warp(int line) {
  meet(nullptr, [](void* const*) {}, line);
}

u64 shuffle(u64 value, u32 source, int line) {
  struct Operands {
    u64 value, source, result;
  };
  return collective(Operands{value, source}, line,
                    [](auto lanes) {
                      for (u32 i = 0; i < 32; ++i) lanes[i].result = lanes[lanes[i].source].value;
                    })
      .result;
}

u32 reduce(Reduction reduction, u32 value, int line) {
  struct Operands {
    u32 value;
    Reduction reduction;
  };
  return collective(Operands{value, reduction}, line,
                    [](auto lanes) {
                      auto [result, reduction] = lanes[0];
                      for (u32 i = 1; i < 32; ++i) {
                        const u32 value = lanes[i].value;
                        if (reduction == kOr) result |= value;
                        if (reduction == kAdd) result += value;
                        if (reduction == kMin && value < result) result = value;
                        if (reduction == kMax && value > result) result = value;
                      }
                      for (u32 i = 0; i < 32; ++i) lanes[i].value = result;
                    })
      .value;
}

// The kernel's polls end in this vote, so a warp that loses it lets the others run.
bool all(bool holds, int line) {
  return collective(holds, line, [](auto lanes) {
    bool result = true;
    for (u32 i = 0; i < 32; ++i) result &= lanes[i];
    for (u32 i = 0; i < 32; ++i) lanes[i] = result;
    if (!result) pause();
  });
}

void mma(float* acc, const u32* a, u32 b0, u32 b1, bool in_float16) {
  (in_float16 ? mma_in<true> : mma_in<false>)(acc, a, b0, b1);
}

u32 transpose(u32 pair) {
  return collective(pair, 0, [](auto lanes) {
    unsigned short matrix[8][8];
    for (u32 i = 0; i < 32; ++i) memcpy(&matrix[row_of(i)][column_of(i)], &lanes[i], sizeof(u32));
    for (u32 i = 0; i < 32; ++i)
      lanes[i] = pair_of(matrix[column_of(i)][row_of(i)], matrix[column_of(i) + 1][row_of(i)]);
  });
}

void load_matrices(u32* matrices, const void* row, bool transposed) {
  struct Operands {
    u32* matrices;
    const unsigned short* row;
    bool transposed;
  };
  require_shared(row, 16);
  require_aligned(row, 16);
  const Operands own{matrices, static_cast<const unsigned short*>(row), transposed};
  collective(own, transposed, [](auto lanes) {
    for (u32 i = 0; i < 32; ++i) {
      for (u32 matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](u32 row, u32 column) {
          return lanes[i].transposed ? lanes[8 * matrix + column].row[row]
                                     : lanes[8 * matrix + row].row[column];
        };
        lanes[i].matrices[matrix] =
            pair_of(at(row_of(i), column_of(i)), at(row_of(i), column_of(i) + 1));
      }
    }
  });
}

}  // namespace emulator
