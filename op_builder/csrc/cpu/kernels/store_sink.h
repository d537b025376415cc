#pragma once

#include "../product/product.h"

namespace moe {

// Rounds tiles into a matrix, after adding the biases of `linear` if that is given, and multiplying by `scale`.
template <typename T>
class StoreSink final : public Sink {
 public:
  explicit StoreSink(const View& output, const Linear* linear = nullptr, float scale = 1)
      : output_(output), linear_(linear), scale_(scale), streamed_(!linear && scale == 1 && is_streamed(output)) {}

  void expect(const Region& region) const override {
    if (streams(region)) return;
    for (int64_t row = 0; row < region.rows; ++row) {
      prefetch(output_.row<T>(region.row + row) + region.column, region.columns);
    }
  }

  void finish(const Tile& finished) const override {
    const Tile tile = finished;  // a copy, which the stores below cannot alias
    const T* bias = linear_ ? static_cast<const T*>(linear_->groups[tile.group].bias) : nullptr;
    const bool streamed = streams(tile), plain = tile.columns == kPanel && !bias && scale_ == 1;
    for (int64_t row = 0; row < tile.rows; ++row) {
      const float* sums = tile.sums(row);
      T* to = output_.row<T>(tile.row + row) + tile.column;
      if (streamed) {
        MOE_UNROLL
        for (int at = 0; at < kPanel; at += kLanes) stream(to + at, load(sums + at));
        continue;
      }
      if (plain) {
        MOE_UNROLL
        for (int at = 0; at < kPanel; at += kLanes) store(to + at, load(sums + at));
        continue;
      }
      for (int64_t at = 0, count = tile.columns; count > 0; at += kLanes, count -= kLanes) {
        store(to + at, scale_ * (bias ? load(sums + at) + load(bias + tile.column + at, count) : load(sums + at)),
              count);
      }
    }
  }

 private:
  // A result of this size leaves the caches before anything reads it, so fetching its old content is wasted.
  static constexpr int64_t kStreamedBytes = 16 << 20;

  static bool is_streamed(const View& output) {
    const int64_t stride = output.stride * sizeof(T);
    const bool aligned = reinterpret_cast<uintptr_t>(output.data) % kCacheLine == 0 && stride % kCacheLine == 0;
    return kStreams && aligned && output.rows * stride >= kStreamedBytes;
  }

  bool streams(const Region& region) const { return streamed_ && region.columns == kPanel; }

  const View output_;
  const Linear* const linear_;
  const float scale_;
  const bool streamed_;
};

}  // namespace moe
