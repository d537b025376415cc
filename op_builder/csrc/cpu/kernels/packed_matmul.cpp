// Multiplying a few rows by 8-bit or 4-bit weights, which are unpacked in registers.
#include "../host.h"
#include "../simd/simd.h"
#include "kernels.h"

namespace moe {
namespace {

typedef int32_t Words __attribute__((vector_size(sizeof(Vec))));

constexpr int64_t kDepth = 32;   // inputs that are summed before the scales apply
constexpr int64_t kSpan = 1024;  // outputs of one task

// Multiplies `depth` inputs by their codes, and adds the sums times `scales` to `totals`. Each input has one vector of
// words, and a word holds the codes of neighbouring outputs. `bytes` is how many remain in a row of the codes.
template <int CodeBits>
MOE_INLINE void add_strip(const float* inputs, int64_t depth, const int8_t* codes, int64_t stride, int64_t bytes,
                          const float* scales, float* totals) {
  constexpr int kCodes = 32 / CodeBits;
  Vec sums[kCodes] = {};
  for (int64_t input = 0; input < depth; ++input, codes += stride) {
    Bits words{};
    if (bytes >= static_cast<int64_t>(sizeof words)) {
      std::memcpy(&words, codes, sizeof words);
    } else {
      int8_t rest[sizeof words] = {};
      std::memcpy(rest, codes, bytes);
      std::memcpy(&words, rest, sizeof words);
    }
    prefetch_line(reinterpret_cast<uintptr_t>(codes) + kDepth * stride);
    MOE_UNROLL
    for (int code = 0; code < kCodes; ++code) {
      const Words widened = (Words)(words << (32 - CodeBits * (code + 1))) >> (32 - CodeBits);
      sums[code] += inputs[input] * __builtin_convertvector(widened, Vec);
    }
  }
  float by_code[kCodes][kLanes];
  std::memcpy(by_code, sums, sizeof sums);
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) {
    MOE_UNROLL
    for (int code = 0; code < kCodes; ++code) {
      totals[lane * kCodes + code] += by_code[code][lane] * scales[lane * kCodes + code];
    }
  }
}

template <typename T>
void widen(const T* from, int64_t count, float* to) {
  for (int64_t at = 0; at < count; at += kLanes) store_all(to + at, load(from + at, count - at));
}

template <typename T, int CodeBits>
void multiply(const View& rows, const Groups& groups, const View& codes, const View& scales, const View& biases,
              const View& output) {
  constexpr int64_t kStrip = kLanes * 32 / CodeBits;
  const int64_t in = rows.columns, block = codes.rows / scales.rows, spans = ceil_div(output.columns, kSpan);
  for_each_task(rows.rows * spans, [&](int64_t task) {
    const int64_t row = task / spans, start = task % spans * kSpan, width = std::min(kSpan, output.columns - start);
    const int64_t group = std::upper_bound(groups.starts.begin(), groups.starts.end(), row) - groups.starts.begin() - 1;
    alignas(kCacheLine) float totals[kSpan] = {}, factors[kSpan] = {}, inputs[kDepth];
    if (biases.data) widen(biases.row<T>(group) + start, width, totals);
    for (int64_t input = 0, depth; input < in; input += depth) {
      const int64_t line = group * in + input;
      depth = std::min(kDepth, block - input % block);
      if (input % block == 0) widen(scales.row<T>(line / block) + start, width, factors);
      widen(rows.row<T>(row) + input, depth, inputs);
      for (int64_t at = 0; at < width; at += kStrip) {
        const int64_t byte = (start + at) * CodeBits / 8;
        add_strip<CodeBits>(inputs, depth, codes.row<int8_t>(line) + byte, codes.stride, codes.columns - byte,
                            factors + at, totals + at);
      }
    }
    for (int64_t at = 0; at < width; at += kLanes)
      store(output.row<T>(row) + start + at, load(totals + at), width - at);
  });
}

}  // namespace

void packed_matmul(Dtype dtype, const View& rows, const Groups& groups, const View& codes, const View& scales,
                   const View& biases, const View& output) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    (codes.columns < output.columns ? multiply<T, 4> : multiply<T, 8>)(rows, groups, codes, scales, biases, output);
  });
}

}  // namespace moe
