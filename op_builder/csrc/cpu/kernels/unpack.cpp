// Unpacking 8-bit and 4-bit weights in one pass.
#include "../host.h"
#include "../simd/simd.h"
#include "kernels.h"

namespace moe {
namespace {

constexpr int64_t kSpan = 512;

// The compiler vectorises these loops for every instruction set.
void widen_codes(const int8_t* bytes, int64_t count, bool halves, float* codes) {
  if (halves) {
#pragma omp simd
    for (int64_t at = 0; at < (count + 1) / 2; ++at) {
      const int32_t byte = bytes[at];
      codes[2 * at] = ((byte & 15) ^ 8) - 8;
      codes[2 * at + 1] = byte >> 4;
    }
  } else {
#pragma omp simd
    for (int64_t at = 0; at < count; ++at) codes[at] = bytes[at];
  }
}

}  // namespace

void unpack(Dtype dtype, const View& codes, const View& scales, const Groups& groups, const View& weights) {
  const int64_t width = weights.columns, inputs = weights.rows / groups.count(), block = weights.rows / scales.rows;
  const bool halves = codes.columns < width;
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    for_each_row(weights.rows, width, [&](int64_t row) {
      if (groups.size(row / inputs) == 0) return;
      alignas(kCacheLine) float widened[kSpan];
      for (int64_t start = 0; start < width; start += kSpan) {
        const int64_t span = std::min(kSpan, width - start);
        const T* scale = scales.row<T>(row / block) + start;
        T* to = weights.row<T>(row) + start;
        widen_codes(codes.row<int8_t>(row) + (halves ? start / 2 : start), span, halves, widened);
        for (int64_t at = 0, count = span; count > 0; at += kLanes, count -= kLanes) {
          store(to + at, load(widened + at, count) * load(scale + at, count), count);
        }
      }
    });
  });
}

}  // namespace moe
