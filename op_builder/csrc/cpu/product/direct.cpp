// The route for a few rows, as in decoding: dot products straight from the weights, which are read once.
#include <array>
#include <utility>

#include "parts.h"

namespace moe {
namespace {

constexpr int kColumns = 4;
constexpr int kRows = kRegisters == 32 ? 6 : 2;
constexpr int64_t kPrefetchDistance = 2048;

// Prefetches `pace` bytes from `ahead` on for each vector of depth, and returns where it stopped.
template <typename T, int Rows>
uintptr_t dot_registers(const T* const* left, const T* const* right, int64_t depth, float* sums, uintptr_t ahead,
                        int64_t pace) {
  constexpr int64_t kSpan = kLanes * kPerWord<T>;
  Vec totals[Rows][kColumns] = {};
  const auto add_span = [&](int64_t at, int64_t count) __attribute__((always_inline)) {
    Vec weights[kColumns];
    MOE_UNROLL
    for (int column = 0; column < kColumns; ++column) weights[column] = load_words(right[column] + at, count);
    MOE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec words = load_words(left[row] + at, count);
      MOE_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        totals[row][column] = multiply_add<kPerWord<T>>(totals[row][column], words, weights[column]);
      }
    }
  };

  int64_t at = 0;
  for (; at + kSpan <= depth; at += kSpan, ahead += pace) {
    for (int64_t bytes = 0; bytes < pace; bytes += kCacheLine) prefetch_line(ahead + bytes);
    add_span(at, kSpan);
  }
  if (at < depth) add_span(at, depth - at);

  MOE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    store_sums(sums + row * kPanel, totals[row][0], totals[row][1], totals[row][2], totals[row][3]);
  }
  return ahead;
}

template <typename T, int... Row>
constexpr auto kernels_by_rows(std::integer_sequence<int, Row...>) {
  return std::array{&dot_registers<T, Row + 1>...};
}

}  // namespace

template <typename T>
void multiply_direct(const Operand<T>& left, int64_t rows, const Operand<T>& right, int64_t columns, int64_t depth,
                     float* sums) {
  static constexpr auto kKernels = kernels_by_rows<T>(std::make_integer_sequence<int, kRows>{});
  const T* left_lines[kFewRows];
  for (int64_t row = 0; row < rows; ++row) left_lines[row] = left.line(row);
  const int64_t passes = ceil_div(rows, kRows), rows_per_pass = ceil_div(rows, passes);
  // The passes over four lines of weights share the fetching of later lines, so that memory never idles.
  const int64_t pace = ceil_div(kColumns * kLanes * kPerWord<T> * sizeof(T), passes);

  for (int64_t column = 0; column < columns; column += kColumns) {
    const T* right_lines[kColumns];
    for (int i = 0; i < kColumns; ++i) right_lines[i] = right.line(std::min(column + i, columns - 1));
    uintptr_t ahead =
        reinterpret_cast<uintptr_t>(right_lines[0]) + kColumns * right.stride * sizeof(T) + kPrefetchDistance;
    for (int64_t row = 0; row < rows; row += rows_per_pass) {
      const auto kernel = kKernels[std::min(rows_per_pass, rows - row) - 1];
      ahead = kernel(left_lines + row, right_lines, depth, sums + row * kPanel + column, ahead, pace);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    std::fill(sums + row * kPanel + columns, sums + row * kPanel + round_up(columns, kLanes), 0.0f);
  }
}

template decltype(multiply_direct<float>) multiply_direct<float>;
template decltype(multiply_direct<Bf16>) multiply_direct<Bf16>;
template decltype(multiply_direct<Fp16>) multiply_direct<Fp16>;

}  // namespace moe
