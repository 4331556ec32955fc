// These are a warp's collectives. The layouts of the fragments are those of the PTX ISA.
#include <string.h>

#include <map>
#include <utility>
#include <vector>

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

// A descriptor gives rows of 16 elements, with K as the major dimension. With the swizzle of 128
// bytes, a row is 128 bytes after the last, and each eight are the "stride byte offset" apart.
struct Described {
  u64 descriptor;
  u32 first_row, rows;

  std::vector<unsigned short> read() const {
    require(descriptor >> 62 == 1, "only the swizzle of 128 bytes is emulated");
    require(!(descriptor & 0x3fffc000c000c000), "a descriptor has a base offset or a reserved bit");
    const u32 start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    require(start % 1024 + 32 <= 128,
            "a matrix that starts within the pattern needs a base offset");
    std::vector<unsigned short> elements(16 * rows);
    for (u32 i = 0; i < 2 * rows; ++i) {
      const u32 row = first_row + i / 2;
      const char* from =
          here.shared + swizzled(start + row / 8 * stride + row % 8 * 128 + i % 2 * 16);
      require_shared(from, 16);
      memcpy(&elements[8 * i], from, 16);
    }
    return elements;
  }
};

// These are what each warp's unfinished wgmmas have read. A warp is its shared memory and index.
using Reads = std::vector<std::pair<Described, std::vector<unsigned short>>>;
std::map<std::pair<const char*, u32>, Reads> unfinished;
Reads& own_reads() { return unfinished[{here.shared, here.thread / 32}]; }

}  // namespace

void wgmma(float* acc, u32 n, const u32* a_registers, u64 a, u64 b, bool in_float16) {
  struct Operands {
    float* acc;
    u32 n;
    const u32* a_registers;
    u64 a, b;
    bool in_float16;
  };
  collective(Operands{acc, n, a_registers, a, b, in_float16}, n, [](auto lanes) {
    const Operands first = lanes[0];
    const auto read = [&](Described matrix, auto set) {
      const auto& elements = own_reads().emplace_back(matrix, matrix.read()).second;
      for (u32 i = 0; i < elements.size(); ++i)
        set(i / 16, i % 16, widen(elements[i], first.in_float16));
    };
    float a[16][16], b[16][256], c[16][256] = {};
    read({first.b, 0, first.n}, [&](u32 row, u32 k, float x) { b[k][row] = x; });
    if (!first.a_registers)
      read({first.a, here.thread / 32 % 4 * 16, 16}, [&](u32 m, u32 k, float x) { a[m][k] = x; });
    for (u32 lane = 0; lane < 32; ++lane) {
      const Operands own = lanes[lane];
      require(own.a == first.a && own.b == first.b, "a wgmma's lanes differ in their descriptors");
      for (u32 i = 0; own.a_registers && i < 8; ++i)
        a[row_of(lane) + i / 2 % 2 * 8][column_of(lane) + i / 4 * 8 + i % 2] =
            widen(own.a_registers[i / 2] >> i % 2 * 16, first.in_float16);
    }
    using Eight = float __attribute__((vector_size(32), aligned(4)));
    for (u32 i = 0; i < 16 * 16; ++i) {
      for (u32 j = 0; j < first.n; j += 8)
        *(Eight*)&c[i / 16][j] += a[i / 16][i % 16] * *(Eight*)&b[i % 16][j];
    }
    for (u32 lane = 0; lane < 32; ++lane) {
      for (u32 i = 0; i < first.n / 2; ++i)
        lanes[lane].acc[i] += c[row_of(lane) + i / 2 % 2 * 8][column_of(lane) + i / 4 * 8 + i % 2];
    }
  });
}

void wait_for_wgmmas() {
  meet(
      nullptr,
      [](void* const*) {
        for (const auto& [matrix, elements] : std::exchange(own_reads(), {}))
          require(matrix.read() == elements, "shared memory changed while a wgmma was reading it");
      },
      0);
}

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
