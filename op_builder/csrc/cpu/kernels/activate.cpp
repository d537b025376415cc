// The activation and its gradient, in one pass each.
#include "../host.h"
#include "activation.h"
#include "kernels.h"

namespace moe {

void activate(Dtype dtype, const View& pre, Activation activation, const View& hidden) {
  const int64_t width = hidden.columns;
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    for_each_row(pre.rows, 4 * width, [&](int64_t row) {
      const T *gate = pre.row<T>(row) + activation.gate(width), *partner = pre.row<T>(row) + activation.partner(width);
      T* to = hidden.row<T>(row);
      with_function(activation.function, [&](auto function) {
        for (int64_t at = 0, count = width; count > 0; at += kLanes, count -= kLanes) {
          Vec value = evaluate<decltype(function)::value>(load(gate + at, count)).value;
          if (activation.gated) value *= load(partner + at, count);
          store(to + at, value, count);
        }
      });
    });
  });
}

void activate_backward(Dtype dtype, const View& grad, const View& pre, Activation activation, const View& grad_pre) {
  const int64_t width = grad.columns, gate = activation.gate(width), partner = activation.partner(width);
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    for_each_row(pre.rows, 4 * width, [&](int64_t row) {
      const T *from = pre.row<T>(row), *upstream = grad.row<T>(row);
      T* to = grad_pre.row<T>(row);
      with_function(activation.function, [&](auto function) {
        for (int64_t at = 0, count = width; count > 0; at += kLanes, count -= kLanes) {
          Vec scale = load(upstream + at, count);
          const Point point = evaluate<decltype(function)::value>(load(from + gate + at, count));
          if (activation.gated) {
            store(to + partner + at, scale * point.value, count);
            scale *= load(from + partner + at, count);
          }
          store(to + gate + at, scale * point.slope, count);
        }
      });
    });
  });
}

}  // namespace moe
