// The activations and their derivatives, which the plain kernels and the fused ones share.
#pragma once

#include "../simd/simd.h"

namespace moe {

// e^x to about 2e-7. It ends in 0 and infinity a little before fp32 does, and keeps NaN.
MOE_INLINE Vec exponential(Vec x) {
  x = x < -88.0f ? splat(-88.0f) : x;
  x = x > 89.0f ? splat(89.0f) : x;
  // Adding 1.5 * 2^23 rounds x / ln 2 to an integer n and leaves it, with the exponent's bias, in the low bits.
  constexpr float kShift = 0x1.8p23f + 127;
  const Vec shifted = x * 1.44269504f + kShift, n = shifted - kShift;
  // ln 2 in two parts, of which the first multiplies n exactly.
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const Vec series =
      1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
  return series * (Vec)((Bits)shifted << 23);
}

MOE_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exponential(-x)); }

struct Point {
  Vec value, slope;
};

template <Function F>
MOE_INLINE Point evaluate(Vec x) {
  if constexpr (F == Function::kSilu) {
    const Vec share = sigmoid(x), value = x * share;
    return {value, share + value * (1.0f - share)};
  } else if constexpr (F == Function::kGelu) {
    // The normal distribution's tail by Abramowitz and Stegun's formula 26.2.17, to 7.5e-8.
    const Vec t = 1.0f / (1.0f + 0.2316419f * (x < 0.0f ? -x : x)), density = 0.39894228f * exponential(-0.5f * x * x);
    const Vec tail =
        density * t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const Vec share = x < 0.0f ? tail : 1.0f - tail;
    return {x * share, share + x * density};
  } else if constexpr (F == Function::kGeluTanh) {
    // (1 + tanh u) / 2 is sigmoid(2u).
    constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
    const Vec share = sigmoid(x * (kLinear + kCubic * x * x)), value = x * share;
    return {value, share + value * (1.0f - share) * (kLinear + 3 * kCubic * x * x)};
  } else {
    const Vec positive = x < 0.0f ? Vec{} : x;
    if constexpr (F == Function::kRelu) return {positive, x <= 0.0f ? Vec{} : splat(1.0f)};
    return {positive * positive, 2.0f * positive};
  }
}

// Calls `body` with the function as a compile-time constant.
template <typename Body>
MOE_INLINE void with_function(Function function, const Body& body) {
  switch (function) {
    case Function::kSilu:
      return body(std::integral_constant<Function, Function::kSilu>{});
    case Function::kGelu:
      return body(std::integral_constant<Function, Function::kGelu>{});
    case Function::kGeluTanh:
      return body(std::integral_constant<Function, Function::kGeluTanh>{});
    case Function::kRelu:
      return body(std::integral_constant<Function, Function::kRelu>{});
    case Function::kReluSquared:
      return body(std::integral_constant<Function, Function::kReluSquared>{});
  }
}

// The backward pass of `count` columns of one row. The pointers are to the first of them, in `pre` and `grad_pre`
// within the first half. Returns their share of the routing weight's gradient.
template <Function F, typename Grad, typename T>
MOE_INLINE float activate_span_backward(Activation activation, int64_t width, const Grad* grad, const T* pre,
                                        float weight, int64_t count, T* grad_pre, T* hidden) {
  const int64_t gate = activation.gate(width), partner = activation.partner(width);
  Vec total{};
  for (int64_t at = 0; count > 0; at += kLanes, count -= kLanes) {
    const Vec upstream = load(grad + at, count), weighted = upstream * weight;
    Point point = evaluate<F>(load(pre + gate + at, count));
    if (activation.gated) {
      const Vec factor = load(pre + partner + at, count);
      store(grad_pre + partner + at, weighted * point.value, count);
      point = {point.value * factor, point.slope * factor};
    }
    store(grad_pre + gate + at, weighted * point.slope, count);
    store(hidden + at, point.value * weight, count);
    total += upstream * point.value;
  }
  return sum(total);
}

}  // namespace moe
