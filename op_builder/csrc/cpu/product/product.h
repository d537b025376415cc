// The matrix product under every kernel. It reads both operands where they lie and hands fp32 tiles to a sink.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "../pages.h"
#include "../simd/simd.h"

namespace moe {

// The columns of a tile, and of the panels into which the right operand is packed.
constexpr int64_t kPanel = 64;
// Up to this many rows do not repay packing. A matrix unit repays it sooner.
#ifdef MOE_AMX
constexpr int64_t kFewRows = 8;
#else
constexpr int64_t kFewRows = kLanes == 16 ? 32 : 12;
#endif

// One side of a product: elements (outer, depth), where outer counts the result's rows or its columns.
// It consists of contiguous lines, which a table lists or which lie `stride` apart.
template <typename T>
struct Operand {
  const T* const* table = nullptr;
  const T* base = nullptr;
  int64_t stride = 0, offset = 0;
  bool along_depth = true;  // one line per outer index; otherwise one per depth

  static Operand listed(const T* const* table, bool along_depth = true) { return {table, nullptr, 0, 0, along_depth}; }
  static Operand rows_of(const View& view) { return {nullptr, view.row<T>(0), view.stride, 0, true}; }

  // The right side of `rows @ weight.T`, or of `rows @ weight` if `backward`.
  static Operand weights(const Weight& weight, bool backward) {
    const bool row_major = weight.in_stride == 1;
    const int64_t stride = row_major ? weight.out_stride : weight.in_stride;
    return {nullptr, static_cast<const T*>(weight.data), stride, 0, row_major != backward};
  }

  const T* line(int64_t index) const { return (table ? table[index] : base + index * stride) + offset; }

  // The part that starts at this element.
  Operand from(int64_t outer, int64_t depth) const {
    const int64_t lines = along_depth ? outer : depth, elements = along_depth ? depth : outer;
    if (table) return {table + lines, nullptr, 0, offset + elements, along_depth};
    return {nullptr, base + lines * stride, stride, offset + elements, along_depth};
  }

  explicit operator bool() const { return table || base; }
  bool operator==(const Operand& other) const {
    return table == other.table && base == other.base && offset == other.offset;
  }
};

// A rectangle of one group's result.
struct Region {
  int64_t group, row, rows, column, columns;
};

// A short, further run of depth, which joins a product's sums before the sink sees them. A product's region says
// which rows of `left`, which group of `right` and which of its columns, counted from `column`.
struct Addend {
  View left;
  const Linear* right;
  bool backward;
  int64_t column = 0;
  bool to_partner = false;
};

template <typename T>
struct Product {
  Region region;
  int64_t depth;
  Operand<T> left, right;
  Operand<T> partner;  // optional: a second right side, whose tiles are wanted together with those of the first
  bool direct;         // whether to skip packing; fixed before any cut, so that cuts never change a result
  const std::vector<Addend>* addends = nullptr;

  Product(Region region, int64_t depth, Operand<T> left, Operand<T> right, Operand<T> partner = {})
      : region(region), depth(depth), left(left), right(right), partner(partner) {
    direct = region.rows <= kFewRows && left.along_depth && right.along_depth && partner.along_depth;
  }

  // Positions count from this product's own corner.
  Product part(int64_t row, int64_t rows, int64_t column, int64_t columns, int64_t skipped_depth = 0) const {
    Product part = *this;
    part.region = {region.group, region.row + row, rows, region.column + column, columns};
    part.depth -= skipped_depth;
    part.left = left.from(row, skipped_depth);
    part.right = right.from(column, skipped_depth);
    if (partner) part.partner = partner.from(column, skipped_depth);
    return part;
  }

  // A product and its partner share each panel.
  int64_t panel_columns() const { return partner ? kPanel / 2 : kPanel; }
};

// Finished sums. Each row is padded to whole vectors, and followed by the partner's row if there is one.
struct Tile : Region {
  const float* values;
  int64_t stride;

  const float* sums(int64_t index) const { return values + index * stride; }
  const float* partner_sums(int64_t index) const { return sums(index) + round_up(columns, kLanes); }
};

// What becomes of a product's tiles. Several threads call it at once, for different regions.
class Sink {
 public:
  // Called before a tile is computed, to prefetch what `finish` will touch.
  virtual void expect(const Region& region) const = 0;
  virtual void finish(const Tile& tile) const = 0;

 protected:
  ~Sink() = default;
};

// Computes the products in order on this thread, fetching each one's operands during the one before.
template <typename T>
void multiply(const Product<T>* products, int64_t count, const Sink& sink);

// Computes the products on all threads, cut to balance them. Tiles start at multiples of `panel_columns()`.
template <typename T>
void multiply_in_parallel(const std::vector<Product<T>>& products, const Sink& sink);

// Uninitialised floats that start on a cache line or, if they are many, on a huge page.
// Keep one from call to call: glibc seldom reuses a freed block of that alignment, and grows the heap instead.
class Buffer {
 public:
  // The content is lost if the buffer has to grow.
  float* reserve(int64_t count) {
    if (count > capacity_ || !data_) {
      const int64_t unit = 4 * count >= kHugePage / 4 ? kHugePage : kCacheLine,
                    bytes = round_up(4 * std::max<int64_t>(count, 1), unit);
      data_.reset(static_cast<float*>(std::aligned_alloc(unit, bytes)));
      if (!data_) throw std::bad_alloc();
      prefer_huge_pages(data_.get(), bytes);
      capacity_ = bytes / 4;
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };
  std::unique_ptr<float, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace moe
