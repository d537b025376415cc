// The gradients of the tokens and routing weights in two products. The first reads the output's gradient where it
// lies, and takes each tile back through the activation. The second is `matmul_sum`.
#include "../host.h"
#include "activation.h"
#include "kernels.h"
#include "updates.h"

namespace moe {
namespace {

template <typename T>
class ActivationBackwardSink final : public Sink {
 public:
  // `shares` [panels, N] receives each tile's share of its rows' routing weight gradients.
  ActivationBackwardSink(const Routes& routes, Activation activation, const View& pre, const View& grad_pre,
                         const View& hidden, float* shares)
      : routes_(routes), activation_(activation), pre_(pre), grad_pre_(grad_pre), hidden_(hidden), shares_(shares) {}

  void expect(const Region& region) const override {
    for (int64_t row = region.row; row < region.row + region.rows; ++row) {
      for (int64_t column = region.column; column < pre_.columns; column += hidden_.columns) {
        prefetch(pre_.row<T>(row) + column, region.columns);
        prefetch(grad_pre_.row<T>(row) + column, region.columns);
      }
      prefetch(hidden_.row<T>(row) + region.column, region.columns);
    }
  }

  void finish(const Tile& tile) const override {
    with_function(activation_.function, [&](auto function) {
      for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
        shares_[tile.column / kPanel * pre_.rows + row] = activate_span_backward<decltype(function)::value>(
            activation_, hidden_.columns, tile.sums(row - tile.row), pre_.row<T>(row) + tile.column,
            routes_.weight(row), tile.columns, grad_pre_.row<T>(row) + tile.column, hidden_.row<T>(row) + tile.column);
      }
    });
  }

 private:
  const Routes& routes_;
  const Activation activation_;
  const View pre_, grad_pre_, hidden_;
  float* const shares_;
};

template <typename T>
float dot(const T* a, const T* b, int64_t count) {
  Vec total{};
  for (int64_t at = 0; at < count; at += kLanes) total += load(a + at, count - at) * load(b + at, count - at);
  return sum(total);
}

}  // namespace

void mlp_backward(Dtype dtype, const View& grad_output, const View& pre, const Routes& routes, const Mlp& mlp,
                  const View& grad_pre, const View& hidden, const View& grad_tokens, float* grad_weights) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    const Groups& groups = routes.groups;
    std::vector<const T*> table;
    list_tokens(grad_output, routes, 0, groups.rows(), table);
    const auto addends = start_updates(Operand<T>::listed(table.data()), groups, mlp.down_updates, true);
    std::vector<Product<T>> products;
    products.reserve(groups.count());
    for (int64_t group = 0; group < groups.count(); ++group) {
      if (groups.size(group) == 0) continue;
      const Region region{group, groups.starts[group], groups.size(group), 0, hidden.columns};
      products.emplace_back(region, grad_output.columns, Operand<T>::listed(table.data() + region.row),
                            Operand<T>::weights(mlp.down.groups[group], true));
      products.back().addends = &addends;
    }
    const int64_t panels = ceil_div(hidden.columns, kPanel);
    std::vector<float> shares(panels * groups.rows());
    multiply_in_parallel(products,
                         ActivationBackwardSink<T>(routes, mlp.activation, pre, grad_pre, hidden, shares.data()));

    for_each_task(products.size(), [&](int64_t index) {
      const Region& region = products[index].region;
      const T* bias = static_cast<const T*>(mlp.down.groups[region.group].bias);
      for (int64_t row = region.row; row < region.row + region.rows; ++row) {
        float total = bias ? dot(table[row], bias, grad_output.columns) : 0.0f;
        for (int64_t panel = 0; panel < panels; ++panel) total += shares[panel * groups.rows() + row];
        grad_weights[routes.slot_of_row[row]] = total;
      }
    });
  });
  // Halves that lie in one matrix are one product of twice the depth, which visits the totals once.
  matmul_sum(dtype, grad_pre, routes, mlp.ups.data(), mlp.joined ? 1 : mlp.ups.size(), mlp.up_updates, true,
             grad_tokens);
}

}  // namespace moe
