// Getting the next block ready while the current one is multiplied.
//
// Weights come from main memory. Each tile prefetches a share of the next block's, and after each tile the lines that
// have arrived are packed. So memory and arithmetic overlap, and the unpacked weights need not stay in the cache.
#pragma once

#include <utility>

#include "parts.h"

namespace moe {

template <typename T>
class Feeder {
 public:
  // Panels are padded with zeros to a multiple of `step_unit` steps.
  Feeder(std::vector<uintptr_t>& addresses, int64_t step_unit) : addresses_(addresses), step_unit_(step_unit) {}

  // Spreads the work over this many tiles. The left side is only prefetched, and only if `with_left`.
  void start(const Product<T>& block, float* panels, bool with_left, int64_t tiles) {
    block_ = &block;
    panels_ = panels;
    steps_ = round_up(ceil_div(block.depth, kPerWord<T>), step_unit_);
    side_ = line_ = listed_ = 0;
    sides_ = block.partner ? 2 : 1;
    for (int side = 0; side < sides_; ++side) {
      list(side ? block.partner : block.right, block.region.columns);
      side_ends_[side + 1] = listed_;
    }
    if (with_left) list(block.left, block.region.rows);
    share_ = ceil_div(listed_, std::max<int64_t>(tiles - 1, 1));
    lookahead_ = {addresses_.data(), addresses_.data() + std::min(share_, listed_), !block.right.along_depth};
    choose_slice();
  }

  bool started() const { return block_; }
  Lookahead& lookahead() { return lookahead_; }

  // To be called after each tile.
  void advance() {
    if (!started()) return;
    while (side_ < sides_ && needed_ <= lookahead_.next - addresses_.data()) pack_slice();
    lookahead_.end = addresses_.data() + std::min(lookahead_.end - addresses_.data() + share_, listed_);
  }

  // Packs whatever is left, and returns the steps of each panel.
  int64_t finish() {
    while (side_ < sides_) pack_slice();
    const int64_t filled = ceil_div(block_->depth, kPerWord<T>);
    for (int64_t panel = 0; panel < ceil_div(block_->region.columns, block_->panel_columns()); ++panel) {
      std::fill_n(panels_ + (panel * steps_ + filled) * kPanel, (steps_ - filled) * kPanel, 0.0f);
    }
    lookahead_ = {};
    block_ = nullptr;
    return steps_;
  }

 private:
  static constexpr int64_t kSliceLines = 64;

  const Operand<T>& side() const { return side_ ? block_->partner : block_->right; }
  int64_t side_lines() const { return side().along_depth ? block_->region.columns : block_->depth; }

  void list(const Operand<T>& operand, int64_t outer) {
    int64_t lines = operand.along_depth ? outer : block_->depth, length = operand.along_depth ? block_->depth : outer;
    if (!operand.table && operand.stride == length) length *= std::exchange(lines, 1);
    const size_t most = listed_ + lines * (length * sizeof(T) / kLookaheadBytes + 2);
    if (addresses_.size() < most) addresses_.resize(most);
    uintptr_t* to = addresses_.data() + listed_;
    for (int64_t line = 0; line < lines; ++line) {
      const uintptr_t start = reinterpret_cast<uintptr_t>(operand.line(line)), end = start + length * sizeof(T);
      for (uintptr_t address = start & -kCacheLine; address < end; address += kLookaheadBytes) *to++ = address;
    }
    listed_ = to - addresses_.data();
  }

  // The next few lines, and how many addresses have to arrive before them.
  void choose_slice() {
    while (side_ < sides_ && line_ == side_lines()) ++side_, line_ = 0;
    if (side_ == sides_) return;
    slice_ = std::min(side().along_depth ? kLanes : kSliceLines, side_lines() - line_);
    needed_ = side_ends_[side_] + (side_ends_[side_ + 1] - side_ends_[side_]) * (line_ + slice_) / side_lines();
  }

  // Where this column of the current side goes.
  float* place(int64_t column) const {
    const int64_t width = block_->panel_columns(), panel = column / width;
    const int64_t shift = side_ ? round_up(std::min(width, block_->region.columns - panel * width), kLanes) : 0;
    return panels_ + panel * steps_ * kPanel + shift + column % width;
  }

  void pack_slice() {
    const int64_t width = block_->panel_columns(), columns = block_->region.columns;
    if (side().along_depth) {
      pack_right(side().from(line_, 0), slice_, block_->depth, place(line_));
    } else {
      for (int64_t column = 0; column < columns; column += width) {
        float* words = place(column) + line_ / kPerWord<T> * kPanel;
        pack_right(side().from(column, line_), std::min(width, columns - column), slice_, words);
      }
    }
    line_ += slice_;
    choose_slice();
  }

  std::vector<uintptr_t>& addresses_;
  const int64_t step_unit_;
  const Product<T>* block_ = nullptr;
  float* panels_ = nullptr;
  int64_t steps_ = 0;
  // The next slice to pack: of the right side (0) or its partner (1), from which line, and how many.
  int side_ = 0, sides_ = 0;
  int64_t line_ = 0, slice_ = 0;
  // Positions in `addresses_`.
  int64_t side_ends_[3] = {}, listed_ = 0, share_ = 0, needed_ = 0;
  Lookahead lookahead_{};
};

}  // namespace moe
