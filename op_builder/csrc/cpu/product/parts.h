// The parts that `multiply` is made of. A *step* is one word of depth.
#pragma once

#include "product.h"

namespace moe {

constexpr int kTileRows = 6;
// A tile prefetches this many lines that follow its own, so they too must be listed.
constexpr int kLinesAhead = 8;

// Addresses to prefetch, kLookaheadBytes at each. Tiles work through them at a steady pace while they compute.
constexpr int64_t kLookaheadBytes = 2 * kCacheLine;
struct Lookahead {
  const uintptr_t *next, *end;
  bool scattered;  // short runs, which arrive sooner if they go no further than the L2 cache
};

// sums[row, :columns] (+)= lines[row][:steps] panel[:steps, :columns], for up to kTileRows rows and whole vectors.
template <int PerWord>
void multiply_tile(const void* const* lines, int64_t rows, const float* panel, int64_t columns, int64_t steps,
                   float* sums, int64_t stride, bool add, Lookahead& lookahead);

// sums[row, column] = left.line(row) . right.line(column), with rows kPanel apart and 0 up to a whole vector.
template <typename T>
void multiply_direct(const Operand<T>& left, int64_t rows, const Operand<T>& right, int64_t columns, int64_t depth,
                     float* sums);

// words[step, outer], with steps kPanel apart and 0 up to a whole vector.
template <typename T>
void pack_right(const Operand<T>& right, int64_t columns, int64_t depth, float* words);

// words[outer, step], with lines `stride` apart and 0 up to a whole vector.
template <typename T>
void pack_left(const Operand<T>& left, int64_t rows, int64_t depth, float* words, int64_t stride);

}  // namespace moe
