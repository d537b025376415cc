// One thread's products, in blocks whose packed right side stays in the L2 cache.
#include "../host.h"
#include "addends.h"
#include "feeder.h"

namespace moe {
namespace {

// Two blocks fit in the L2 cache: 256 KiB each on processors with AVX-512, otherwise 128 KiB.
constexpr int64_t kBlockWords = kLanes == 16 ? 1 << 16 : 1 << 15;
constexpr int64_t kMaxSteps = kLanes == 16 ? 512 : 256;
// These bound a thread's scratch memory.
constexpr int64_t kMaxRows = 768, kMaxPanels = 16;
// The matrix unit's kernels are compiled for each shape, so shapes are padded to its registers.
constexpr int64_t kUnitRows = 32, kUnitSteps = 16;

// The size of equal parts of `total`, each a multiple of `unit` and at most `limit`, which is one too.
int64_t even_part(int64_t total, int64_t limit, int64_t unit) {
  return total <= limit ? std::max<int64_t>(total, 1) : round_up(ceil_div(total, ceil_div(total, limit)), unit);
}

// A product over a range of the depth. Unless it is both `first` and `last`, its sums wait in scratch memory.
template <typename T>
struct Block : Product<T> {
  bool first, last;
  int64_t panel;  // how many panels of waiting sums precede its own
};

template <typename T>
void add_blocks(const Product<T>& product, std::vector<Block<T>>& blocks) {
  const int64_t rows = product.region.rows, columns = product.region.columns, width = product.panel_columns();
  if (rows == 0 || columns == 0) return;
  if (product.direct) return blocks.push_back({product, true, true, 0});

  const int64_t height = even_part(rows, kMaxRows, kTileRows), span = even_part(columns, kMaxPanels * width, width);
  const int64_t depth = even_part(product.depth, kMaxSteps * kPerWord<T>, kUnitSteps * kPerWord<T>);
  const int64_t panels = kBlockWords / (round_up(ceil_div(depth, kPerWord<T>), kUnitSteps) * kPanel);
  const int64_t block_columns = even_part(span, panels * width, width);
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t start = 0; start < columns; start += span) {
      const int64_t end = std::min(start + span, columns);
      for (int64_t at = 0; at == 0 || at < product.depth; at += depth) {
        for (int64_t column = start; column < end; column += block_columns) {
          auto part =
              product.part(row, std::min(height, rows - row), column, std::min(block_columns, end - column), at);
          const bool last = part.depth <= depth;
          part.depth = std::min(part.depth, depth);
          blocks.push_back({part, at == 0, last, (column - start) / width});
        }
      }
    }
  }
}

// Reused from call to call, to spare page faults. Nothing in it is read before the same call has written it.
struct Scratch {
  Buffer left, right, waiting, addends;
  std::vector<uintptr_t> addresses;
};

template <typename T>
bool same_left(const Block<T>& a, const Block<T>& b) {
  return a.left == b.left && a.region.rows == b.region.rows && a.depth == b.depth && a.direct == b.direct;
}

template <typename T>
class Worker {
 public:
  Worker(const Sink& sink, Scratch& scratch)
      : sink_(sink),
        scratch_(scratch),
        matrix_unit_(kPerWord<T> == 2 && has_matrix_unit()),
        feeder_(scratch.addresses, matrix_unit_ ? kUnitSteps : 1),
        addends_(scratch.addends, kUnitRows, matrix_unit_ ? kUnitSteps : 1) {
    panels_ = scratch.right.reserve(2 * kBlockWords);
    next_panels_ = panels_ + kBlockWords;
  }

  ~Worker() {
    finish_streams();
    if (matrix_unit_) release_matrix_unit();
  }

  void run(const Block<T>& block, const Block<T>* previous, const Block<T>* next) {
    if (block.last) addends_.pack(block);
    if (block.direct) return run_direct(block);
    if (!feeder_.started()) feeder_.start(block, next_panels_, false, 1);
    steps_ = feeder_.finish();
    std::swap(panels_, next_panels_);
    if (!previous || !same_left(block, *previous)) prepare_left(block);
    // The matrix unit's kernels do not prefetch, so its blocks are packed when their turn comes.
    if (next && !next->direct && !matrix_unit_) {
      const int64_t panels = ceil_div(block.region.columns, block.panel_columns());
      feeder_.start(*next, next_panels_, !same_left(block, *next), ceil_div(block.region.rows, kTileRows) * panels);
    }
    run_tiles(block);
  }

 private:
  void run_direct(const Block<T>& block) {
    const Region& region = block.region;
    for (int64_t column = 0; column < region.columns; column += block.panel_columns()) {
      const int64_t columns = std::min(block.panel_columns(), region.columns - column);
      const Tile tile{{region.group, region.row, region.rows, region.column + column, columns}, sums_, kPanel};
      sink_.expect(tile);
      multiply_direct(block.left, region.rows, block.right.from(column, 0), columns, block.depth, sums_);
      if (block.partner) {
        float* sums = sums_ + round_up(columns, kLanes);
        multiply_direct(block.left, region.rows, block.partner.from(column, 0), columns, block.depth, sums);
      }
      if (!addends_.empty()) add_addends(tile, 0, column / block.panel_columns(), sums_);
      sink_.finish(tile);
    }
  }

  // Lines that already consist of words are read where they lie, so gathering them costs nothing.
  void prepare_left(const Block<T>& block) {
    const int64_t rows = block.region.rows;
    if (sizeof(T) * kPerWord<T> == 4 && block.left.along_depth && block.depth % kPerWord<T> == 0 && !matrix_unit_) {
      for (int64_t row = 0; row < rows; ++row) lines_[row] = block.left.line(row);
    } else {
      // An odd number of cache lines, so that the rows spread over the cache's sets.
      left_stride_ = (ceil_div(steps_, 16) | 1) * 16;
      float* words = scratch_.left.reserve(round_up(rows, kUnitRows) * left_stride_);
      pack_left(block.left, rows, block.depth, words, left_stride_);
      for (int64_t row = 0; row < rows; ++row) lines_[row] = words + row * left_stride_;
    }
    // The next block usually starts again from the top.
    for (int64_t row = 0; row < kLinesAhead; ++row) lines_[rows + row] = lines_[row];
  }

  void run_tiles(const Block<T>& block) {
    const Region& region = block.region;
    const int64_t width = block.panel_columns(), padded_rows = round_up(region.rows, kUnitRows);
    float* waiting = block.first && block.last ? nullptr : scratch_.waiting.reserve(kMaxPanels * padded_rows * kPanel);
    for (int64_t row = 0, rows; row < region.rows; row += rows) {
      rows = tile_rows(region.rows - row);
      for (int64_t panel = 0, column = 0; column < region.columns; ++panel, column += width) {
        const int64_t columns = std::min(width, region.columns - column);
        float* sums = waiting ? waiting + ((block.panel + panel) * padded_rows + row) * kPanel : sums_;
        const Tile tile{{region.group, region.row + row, rows, region.column + column, columns}, sums, kPanel};
        if (waiting) prefetch(sums, rows * kPanel);
        if (block.last) sink_.expect(tile);
        const int64_t packed_columns = round_up(columns, kLanes) * (block.partner ? 2 : 1);
        compute(row, rows, panels_ + panel * steps_ * kPanel, packed_columns, sums, !block.first);
        if (block.last && !addends_.empty()) add_addends(tile, row, panel, sums);
        if (block.last) sink_.finish(tile);
        feeder_.advance();
      }
    }
  }

  int64_t tile_rows(int64_t remaining) const {
    if (matrix_unit_) return std::min(remaining, kUnitRows);
    // A last tile of one or two rows would wait for its own sums, so the last two share their rows.
    return remaining <= kTileRows ? remaining : remaining <= kTileRows + 2 ? kTileRows - 2 : kTileRows;
  }

  void compute(int64_t row, int64_t rows, const float* panel, int64_t columns, float* sums, bool add) {
    if (matrix_unit_ && steps_ > 0) {
      // The rows that pad the tile hold leftovers, and their sums are never read.
      matrix_unit_multiply(round_up(rows, kUnitRows / 2), columns, 2 * steps_, static_cast<const Bf16*>(lines_[row]),
                           2 * left_stride_, reinterpret_cast<const Bf16*>(panel), kPanel, sums, kPanel, add);
    } else if (matrix_unit_) {
      std::fill_n(sums, rows * kPanel, 0.0f);
    } else {
      multiply_tile<kPerWord<T>>(lines_ + row, rows, panel, columns, steps_, sums, kPanel, add, feeder_.lookahead());
    }
  }

  // For the tile at this row and panel of its block.
  void add_addends(const Tile& tile, int64_t row, int64_t panel, float* sums) {
    const int64_t columns = round_up(tile.columns, kLanes);
    const auto add = [&](const float* left, int64_t stride, const float* right, int64_t steps, float* to) {
      if (matrix_unit_) {
        return matrix_unit_multiply(round_up(tile.rows, kUnitRows / 2), columns, 2 * steps,
                                    reinterpret_cast<const Bf16*>(left), 2 * stride,
                                    reinterpret_cast<const Bf16*>(right), kPanel, to, kPanel, true);
      }
      for (int64_t done = 0; done < tile.rows; done += kTileRows) {
        const void* lines[kTileRows + kLinesAhead];
        for (int line = 0; line < kTileRows + kLinesAhead; ++line) lines[line] = left + (done + line) * stride;
        multiply_tile<kPerWord<T>>(lines, std::min<int64_t>(kTileRows, tile.rows - done), right, columns, steps,
                                   to + done * kPanel, kPanel, true, feeder_.lookahead());
      }
    };
    addends_.each(row, panel, sums, sums + columns, add);
  }

  const Sink& sink_;
  Scratch& scratch_;
  const bool matrix_unit_;
  Feeder<T> feeder_;
  Addends<T> addends_;
  int64_t steps_ = 0, left_stride_ = 0;
  float *panels_, *next_panels_;
  const void* lines_[kMaxRows + kLinesAhead];
  alignas(kCacheLine) float sums_[std::max(kUnitRows, kFewRows) * kPanel];
};

Scratch& thread_scratch() {
  thread_local Scratch scratch;
  return scratch;
}

}  // namespace

template <typename T>
void multiply(const Product<T>* products, int64_t count, const Sink& sink) {
  std::vector<Block<T>> blocks;
  blocks.reserve(count);
  for (int64_t index = 0; index < count; ++index) add_blocks(products[index], blocks);
  Worker<T> worker(sink, thread_scratch());
  for (size_t index = 0; index < blocks.size(); ++index) {
    const Block<T>* block = &blocks[index];
    worker.run(*block, index > 0 ? block - 1 : nullptr, index + 1 < blocks.size() ? block + 1 : nullptr);
  }
}

template decltype(multiply<float>) multiply<float>;
template decltype(multiply<Bf16>) multiply<Bf16>;
template decltype(multiply<Fp16>) multiply<Fp16>;

}  // namespace moe
