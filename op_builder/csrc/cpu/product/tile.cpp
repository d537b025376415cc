// The innermost kernel: a tile of sums that stays in registers for the whole depth.
#include <array>
#include <utility>

#include "parts.h"

namespace moe {
namespace {

// kTileRows x kVectors sums, a row of the panel and one broadcast word fill the registers.
constexpr int kVectors = kRegisters / 8;

template <int PerWord, int Rows, int Vectors>
void multiply_registers(const void* const* lines, const float* panel, int64_t steps, float* sums, int64_t stride,
                        bool add, Lookahead& lookahead) {
  const char* left[Rows];
  Vec totals[Rows][Vectors];
  MOE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    left[row] = static_cast<const char*>(lines[row]);
    MOE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) totals[row][vector] = Vec{};
  }

  const uintptr_t *next = lookahead.next, *const end = lookahead.end;
  for (int64_t step = 0; step < steps; ++step, panel += kPanel) {
    if (step % 4 == 0) {
      // A cache line lasts 16 steps, in which this passes over all the lines of the next tile.
      const void* const* coming = lines + Rows + (step / 2 & (kLinesAhead - 1));
      __builtin_prefetch(static_cast<const float*>(coming[0]) + step);
      __builtin_prefetch(static_cast<const float*>(coming[1]) + step);
      if (next != end && lookahead.scattered) {
        prefetch_line(*next);
        prefetch_line(*next++ + kCacheLine);
      } else if (next != end) {
        const char* address = reinterpret_cast<const char*>(*next++);
        __builtin_prefetch(address);
        __builtin_prefetch(address + kCacheLine);
      }
    }
    Vec right[Vectors];
    MOE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) right[vector] = load(panel + vector * kLanes);
    MOE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      float word;
      std::memcpy(&word, left[row] + step * sizeof word, sizeof word);
      MOE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        totals[row][vector] = multiply_add<PerWord>(totals[row][vector], splat(word), right[vector]);
      }
    }
  }
  lookahead.next = next;

  MOE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    MOE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      float* to = sums + row * stride + vector * kLanes;
      store(to, add ? totals[row][vector] + load(to) : totals[row][vector]);
    }
  }
}

template <int PerWord, int... Shape>
constexpr auto kernels_by_shape(std::integer_sequence<int, Shape...>) {
  return std::array{&multiply_registers<PerWord, Shape / kVectors + 1, Shape % kVectors + 1>...};
}

}  // namespace

template <int PerWord>
void multiply_tile(const void* const* lines, int64_t rows, const float* panel, int64_t columns, int64_t steps,
                   float* sums, int64_t stride, bool add, Lookahead& lookahead) {
  static constexpr auto kKernels = kernels_by_shape<PerWord>(std::make_integer_sequence<int, kTileRows * kVectors>{});
  for (int64_t column = 0; column < columns; column += kVectors * kLanes) {
    const int64_t vectors = std::min<int64_t>(kVectors, (columns - column) / kLanes);
    kKernels[(rows - 1) * kVectors + vectors - 1](lines, panel + column, steps, sums + column, stride, add, lookahead);
  }
}

template decltype(multiply_tile<1>) multiply_tile<1>;
#ifdef MOE_PAIRS
template decltype(multiply_tile<2>) multiply_tile<2>;
#endif

}  // namespace moe
