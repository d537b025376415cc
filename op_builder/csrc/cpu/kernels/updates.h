// Low-rank updates. The first factor that rows meet takes a thin product of its own, and the other is an addend of the
// layer's product. So an update reaches the fp32 sums, and is never rounded into the weights or the layer's output.
#pragma once

#include "store_sink.h"

namespace moe {

// Fills each update's `thin` from `rows`, which are the layer's inputs or, if `backward`, its output's gradient.
template <typename T>
std::vector<Addend> start_updates(const Operand<T>& rows, const Groups& groups, const std::vector<Update>& updates,
                                  bool backward) {
  std::vector<Addend> addends;
  for (const Update& update : updates) {
    if (update.thin.columns == 0) continue;
    const Linear& factor = backward ? update.second : update.first;
    std::vector<Product<T>> products;
    for (int64_t group = 0; group < groups.count(); ++group) {
      if (groups.size(group) == 0) continue;
      const Region region{group, groups.starts[group], groups.size(group), 0, update.thin.columns};
      products.emplace_back(region, backward ? factor.out : factor.in,
                            rows.from(region.row, backward ? update.column : 0),
                            Operand<T>::weights(factor.groups[group], backward));
    }
    multiply_in_parallel(products, StoreSink<T>(update.thin, nullptr, update.scale));
    addends.push_back(
        {update.thin, backward ? &update.first : &update.second, backward, backward ? 0 : -update.column});
  }
  return addends;
}

}  // namespace moe
