// The product that ends the MLP in either direction, added straight into each token's fp32 total.
//
// A task owns a rectangle of the output and visits the groups in order. So no two threads add to one total, the order
// of every sum is fixed, and the skew of the groups does not matter.
#include "../host.h"
#include "kernels.h"
#include "updates.h"

namespace moe {
namespace {

constexpr int64_t kColumnUnit = kPanel / 2, kMaxColumns = 4 * kPanel;

struct Grid {
  int64_t token_parts, column_parts;
};

// The cut that finishes soonest. Cutting the tokens repeats the packing of the weights, and cutting the columns
// repeats the reading of the rows: about 8 rows' and 8 columns' worth of work.
Grid choose_grid(int64_t columns, double rows_per_group, int64_t threads) {
  const int64_t units = ceil_div(columns, kColumnUnit), fewest = ceil_div(columns, kMaxColumns);
  const int64_t most_token_parts = std::min<int64_t>(threads, rows_per_group / 4 + 1);
  Grid best{1, fewest};
  double best_time = -1;
  for (int64_t column_parts = fewest; column_parts <= std::min(units, fewest + threads); ++column_parts) {
    for (int64_t token_parts = 1; token_parts <= most_token_parts; ++token_parts) {
      const double width = ceil_div(units, column_parts) * kColumnUnit + 8, height = rows_per_group / token_parts + 8;
      const double time = ceil_div(token_parts * column_parts, threads) * width * height;
      if (best_time < 0 || time < best_time) best = {token_parts, column_parts}, best_time = time;
    }
  }
  return best;
}

Buffer& thread_totals() {
  thread_local Buffer buffer;
  return buffer;
}

template <typename T>
class TokenTotals final : public Sink {
 public:
  // `area` is in tokens and columns of the output. A thread works on one area at a time.
  TokenTotals(const Region& area, const Routes& routes, const Linear* biased)
      : area_(area), routes_(routes), biased_(biased), stride_(round_up(area.columns, kLanes)) {
    totals_ = thread_totals().reserve(area.rows * stride_);
    std::fill_n(totals_, area.rows * stride_, 0.0f);
  }

  void expect(const Region& region) const override {
    for (int64_t row = 0; row < region.rows; ++row) prefetch(total(region.row + row, region.column), region.columns);
  }

  void finish(const Tile& finished) const override {
    const Tile tile = finished;  // a copy, which the stores below cannot alias
    const T* bias = biased_ ? static_cast<const T*>(biased_->groups[tile.group].bias) : nullptr;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float* sums = tile.sums(row);
      float* to = total(tile.row + row, tile.column);
      if (tile.columns == kPanel) {
        MOE_UNROLL
        for (int at = 0; at < kPanel; at += kLanes) store(to + at, load(to + at) + load(sums + at));
      } else {
        for (int at = 0; at < tile.columns; at += kLanes) store(to + at, load(to + at) + load(sums + at));
      }
      if (!bias) continue;
      const float weight = routes_.weight(tile.row + row);
      for (int at = 0; at < tile.columns; at += kLanes) {
        store(to + at, load(to + at) + weight * load(bias + tile.column + at, tile.columns - at));
      }
    }
  }

  void write(const View& output) const {
    for (int64_t token = 0; token < area_.rows; ++token) {
      T* to = output.row<T>(area_.row + token) + area_.column;
      const float* from = totals_ + token * stride_;
      for (int64_t at = 0; at < area_.columns; at += kLanes) store(to + at, load(from + at), area_.columns - at);
    }
  }

 private:
  float* total(int64_t row, int64_t column) const {
    return totals_ + (routes_.token(row) - area_.row) * stride_ + (column - area_.column);
  }

  const Region area_;
  const Routes& routes_;
  const Linear* const biased_;
  const int64_t stride_;
  float* totals_;
};

// The first row of the group whose token is not before this one.
int64_t first_row(const Routes& routes, int64_t group, int64_t token) {
  const int32_t* slots = routes.slot_of_row;
  const std::vector<int64_t>& starts = routes.groups.starts;
  return std::lower_bound(slots + starts[group], slots + starts[group + 1], token * routes.choices) - slots;
}

template <typename T>
void sum_area(const Region& area, const View& rows, const Routes& routes, const Linear* linears, int64_t count,
              const std::vector<Addend>& addends, bool backward, const View& output) {
  const Groups& groups = routes.groups;
  const int64_t depth = rows.columns / count;
  std::vector<Product<T>> products;
  products.reserve(groups.count() * count);
  for (int64_t group = 0; group < groups.count(); ++group) {
    const int64_t begin = first_row(routes, group, area.row), end = first_row(routes, group, area.row + area.rows);
    const Region region{group, groups.starts[group], groups.size(group), 0, output.columns};
    for (int64_t index = 0; index < count && begin < end; ++index) {
      const Product<T> whole(region, depth, Operand<T>::rows_of(rows).from(region.row, index * depth),
                             Operand<T>::weights(linears[index].groups[group], backward));
      products.push_back(whole.part(begin - region.row, end - begin, area.column, area.columns));
      if (index == 0) products.back().addends = &addends;
    }
  }
  const TokenTotals<T> totals(area, routes, backward ? nullptr : linears);
  multiply(products.data(), products.size(), totals);
  totals.write(output);
}

}  // namespace

void matmul_sum(Dtype dtype, const View& rows, const Routes& routes, const Linear* linears, int64_t count,
                const std::vector<Update>& updates, bool backward, const View& output) {
  if (output.rows == 0 || output.columns == 0) return;
  std::vector<Addend> addends;
  with_type(dtype, [&](auto element) {
    addends = start_updates(Operand<decltype(element)>::rows_of(rows), routes.groups, updates, backward);
  });
  int64_t busy = 0;
  for (int64_t group = 0; group < routes.groups.count(); ++group) busy += routes.groups.size(group) > 0;
  const Grid grid = choose_grid(output.columns, rows.rows / std::max<double>(busy, 1), thread_count());
  const int64_t units = ceil_div(output.columns, kColumnUnit);
  const auto token_at = [&](int64_t part) { return output.rows * part / grid.token_parts; };
  const auto column_at = [&](int64_t part) {
    return std::min(units * part / grid.column_parts * kColumnUnit, output.columns);
  };
  for_each_task(grid.token_parts * grid.column_parts, [&](int64_t task) {
    const int64_t down = task / grid.column_parts, across = task % grid.column_parts;
    const Region area{0, token_at(down), token_at(down + 1) - token_at(down), column_at(across),
                      column_at(across + 1) - column_at(across)};
    with_type(dtype, [&](auto element) {
      sum_area<decltype(element)>(area, rows, routes, linears, count, addends, backward, output);
    });
  });
}

}  // namespace moe
