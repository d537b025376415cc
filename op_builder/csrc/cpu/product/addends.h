// A block's addends. They are small, so both sides are packed when the block starts.
#pragma once

#include "parts.h"

namespace moe {

template <typename T>
class Addends {
 public:
  // The packed sides are padded to multiples of these rows and steps.
  Addends(Buffer& buffer, int64_t row_unit, int64_t step_unit)
      : buffer_(buffer), row_unit_(row_unit), step_unit_(step_unit) {}

  void pack(const Product<T>& block) {
    packed_.clear();
    if (!block.addends || block.addends->empty()) return;
    const Region& region = block.region;
    const int64_t width = block.panel_columns(), panels = ceil_div(region.columns, width);
    const int64_t rows = round_up(region.rows, row_unit_);
    int64_t all_steps = 0;
    for (const Addend& addend : *block.addends) all_steps += stride_of(addend);
    float* words = buffer_.reserve((rows + panels * kPanel) * all_steps);

    for (const Addend& addend : *block.addends) {
      const int64_t depth = addend.left.columns, filled = ceil_div(depth, kPerWord<T>);
      const int64_t steps = round_up(filled, step_unit_), stride = stride_of(addend);
      const auto right = Operand<T>::weights(addend.right->groups[region.group], addend.backward);
      packed_.push_back({words, words + rows * stride, steps, stride, addend.to_partner});
      pack_left(Operand<T>::rows_of(addend.left).from(region.row, 0), region.rows, depth, words, stride);
      words += rows * stride;
      for (int64_t column = 0; column < region.columns; column += width, words += steps * kPanel) {
        const int64_t columns = std::min(width, region.columns - column);
        pack_right(right.from(addend.column + region.column + column, 0), columns, depth, words);
        std::fill(words + filled * kPanel, words + steps * kPanel, 0.0f);
      }
    }
  }

  bool empty() const { return packed_.empty(); }

  // Calls multiply(left, its stride, panel, steps, sums) for each addend of a tile, placed within the block.
  template <typename Multiply>
  void each(int64_t row, int64_t panel, float* sums, float* partner_sums, const Multiply& multiply) const {
    for (const auto& [left, right, steps, stride, to_partner] : packed_) {
      multiply(left + row * stride, stride, right + panel * steps * kPanel, steps, to_partner ? partner_sums : sums);
    }
  }

 private:
  struct Packed {
    const float *left, *right;
    int64_t steps, stride;
    bool to_partner;
  };

  static int64_t stride_of(const Addend& addend) {
    return round_up(ceil_div(addend.left.columns, kPerWord<T>), kLanes);
  }

  Buffer& buffer_;
  const int64_t row_unit_, step_unit_;
  std::vector<Packed> packed_;
};

}  // namespace moe
