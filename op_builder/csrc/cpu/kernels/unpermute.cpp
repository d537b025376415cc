// Each token's weighted sum of its rows, and its gradients.
#include "../host.h"
#include "../simd/simd.h"
#include "kernels.h"

namespace moe {

void unpermute(Dtype dtype, const View& rows, const int32_t* row_of_slot, const float* slot_weights, int64_t choices,
               const View& output) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    for_each_row(output.rows, output.columns * choices, [&](int64_t token) {
      constexpr int64_t kSpan = 1024;
      Vec totals[kSpan / kLanes];
      for (int64_t column = 0; column < output.columns; column += kSpan) {
        const int64_t count = std::min(kSpan, output.columns - column);
        std::fill_n(totals, ceil_div(count, kLanes), Vec{});
        for (int64_t slot = token * choices; slot < (token + 1) * choices; ++slot) {
          if (row_of_slot[slot] >= rows.rows) continue;
          const T* from = rows.row<T>(row_of_slot[slot]) + column;
          const float weight = slot_weights ? slot_weights[slot] : 1.0f;
          for (int64_t at = 0; at < count; at += kLanes) totals[at / kLanes] += weight * load(from + at, count - at);
        }
        T* to = output.row<T>(token) + column;
        for (int64_t at = 0; at < count; at += kLanes) store(to + at, totals[at / kLanes], count - at);
      }
    });
  });
}

void unpermute_backward(Dtype dtype, const View& grad, const View& rows, const Routes& routes, const View& grad_rows,
                        float* grad_weights) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    for_each_row(rows.rows, rows.columns, [&](int64_t row) {
      const T *upstream = grad.row<T>(routes.token(row)), *values = rows.row<T>(row);
      T* to = grad_rows.row<T>(row);
      const float weight = routes.weight(row);
      Vec total{};
      for (int64_t at = 0, count = rows.columns; count > 0; at += kLanes, count -= kLanes) {
        const Vec slope = load(upstream + at, count);
        total += slope * load(values + at, count);
        store(to + at, slope * weight, count);
      }
      grad_weights[routes.slot_of_row[row]] = sum(total);
    });
  });
}

}  // namespace moe
