// The first product of the experts' forward pass. It reads the tokens where they lie, and activates and weights each
// tile as it is finished. The second is `matmul_sum`.
#include "activation.h"
#include "kernels.h"
#include "updates.h"

namespace moe {
namespace {

template <typename T>
class ActivationSink final : public Sink {
 public:
  ActivationSink(const Routes& routes, const Mlp& mlp, const View& pre, const View& hidden)
      : routes_(routes), mlp_(mlp), pre_(pre), hidden_(hidden) {}

  void expect(const Region& region) const override {
    for (int64_t row = region.row; row < region.row + region.rows; ++row) {
      prefetch(hidden_.row<T>(row) + region.column, region.columns);
      if (!pre_.data) continue;
      prefetch(pre_.row<T>(row) + region.column, region.columns);
      if (mlp_.activation.gated) prefetch(pre_.row<T>(row) + hidden_.columns + region.column, region.columns);
    }
  }

  void finish(const Tile& tile) const override {
    with_function(mlp_.activation.function, [&](auto function) { activate_tile<decltype(function)::value>(tile); });
  }

 private:
  template <Function F>
  void activate_tile(const Tile tile) const {
    const Activation activation = mlp_.activation;
    const T* first_bias = static_cast<const T*>(mlp_.ups.front().groups[tile.group].bias);
    const T* second_bias = static_cast<const T*>(mlp_.ups.back().groups[tile.group].bias);
    const int64_t width = hidden_.columns;
    for (int64_t row = 0; row < tile.rows; ++row) {
      T* pre = pre_.data ? pre_.row<T>(tile.row + row) : nullptr;
      T* hidden = hidden_.row<T>(tile.row + row);
      const float weight = routes_.weight(tile.row + row);
      for (int64_t at = 0, count = tile.columns; count > 0; at += kLanes, count -= kLanes) {
        const int64_t column = tile.column + at;
        Vec gate = load(tile.sums(row) + at), factor = splat(weight);
        if (first_bias) gate += load(first_bias + column, count);
        if (pre) store(pre + column, gate, count);
        if (activation.gated) {
          Vec partner = load(tile.partner_sums(row) + at);
          if (second_bias) partner += load(second_bias + column, count);
          if (pre) store(pre + width + column, partner, count);
          if (activation.gate_last) std::swap(gate, partner);
          factor *= partner;
        }
        store(hidden + column, evaluate<F>(gate).value * factor, count);
      }
    }
  }

  const Routes& routes_;
  const Mlp& mlp_;
  const View pre_, hidden_;
};

// An update of the whole pre-activation is one addend for each of its `parts`.
std::vector<Addend> by_part(const std::vector<Addend>& addends, int64_t parts, int64_t width) {
  std::vector<Addend> found;
  for (const Addend& addend : addends) {
    for (int64_t part = 0, column = addend.column; part < parts; ++part, column += width) {
      if (column >= 0 && column < addend.right->out)
        found.push_back({addend.left, addend.right, false, column, part == 1});
    }
  }
  return found;
}

}  // namespace

void mlp_up(Dtype dtype, const View& tokens, const Routes& routes, const Mlp& mlp, const View& pre,
            const View& hidden) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    const Groups& groups = routes.groups;
    std::vector<const T*> table;
    list_tokens(tokens, routes, 0, groups.rows(), table);
    const auto addends = by_part(start_updates(Operand<T>::listed(table.data()), groups, mlp.up_updates, false),
                                 mlp.ups.size(), hidden.columns);
    std::vector<Product<T>> products;
    products.reserve(groups.count());
    for (int64_t group = 0; group < groups.count(); ++group) {
      if (groups.size(group) == 0) continue;
      const Region region{group, groups.starts[group], groups.size(group), 0, hidden.columns};
      const auto weights = [&](const Linear& up) { return Operand<T>::weights(up.groups[group], false); };
      products.emplace_back(region, tokens.columns, Operand<T>::listed(table.data() + region.row), weights(mlp.ups[0]),
                            mlp.activation.gated ? weights(mlp.ups[1]) : Operand<T>{});
      products.back().addends = &addends;
    }
    multiply_in_parallel(products, ActivationSink<T>(routes, mlp, pre, hidden));
  });
}

}  // namespace moe
