// Element types and the plain views that the kernels take. Only bindings/ includes torch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace moe {

struct Bf16 {
  uint16_t bits;
};
struct Fp16 {
  uint16_t bits;
};

enum class Dtype { kFp32, kBf16, kFp16 };

// Calls `body` with a value of the element type.
template <typename Body>
void with_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFp32:
      return body(float{});
    case Dtype::kBf16:
      return body(Bf16{});
    case Dtype::kFp16:
      return body(Fp16{});
  }
}

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// A matrix whose rows are contiguous. Strides count elements.
struct View {
  void* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;

  template <typename T>
  T* row(int64_t index) const {
    return static_cast<T*>(data) + index * stride;
  }
};

// One group's [out, in] matrix, of which one stride is 1, and its contiguous bias if it has one.
struct Weight {
  const void* data = nullptr;
  int64_t out_stride = 0, in_stride = 0;
  const void* bias = nullptr;
};

// A linear layer of every group. The entries of groups without rows are blank.
struct Linear {
  int64_t out = 0, in = 0;
  std::vector<Weight> groups;
};

// Group g owns the rows from starts[g] up to starts[g + 1].
struct Groups {
  std::vector<int64_t> starts;

  int64_t count() const { return static_cast<int64_t>(starts.size()) - 1; }
  int64_t rows() const { return starts.back(); }
  int64_t size(int64_t group) const { return starts[group + 1] - starts[group]; }
};

// Where each row comes from. Within a group the slots ascend.
struct Routes {
  Groups groups;
  const int32_t* slot_of_row = nullptr;
  const float* slot_weights = nullptr;
  int32_t choices = 1;

  int32_t token(int64_t row) const { return slot_of_row[row] / choices; }
  float weight(int64_t row) const { return slot_weights[slot_of_row[row]]; }
};

enum class Function { kSilu, kGelu, kGeluTanh, kRelu, kReluSquared };

struct Activation {
  Function function;
  bool gated, gate_last;

  // Where the gate and its partner start in a row of the pre-activation, for hidden rows of this width.
  int64_t gate(int64_t width) const { return gated && gate_last ? width : 0; }
  int64_t partner(int64_t width) const { return gated && !gate_last ? width : 0; }
};

// A low-rank term `scale * second @ first` of the weights of a layer, whose outputs start at `column`.
struct Update {
  Linear first, second;
  float scale;
  int64_t column;
  // [N, r], a result: `scale` times the layer's inputs by `first`, or going backward its gradient by `second`.
  View thin;
};

// `ups` are the [F, H] parts of the pre-activation, in its order: two if gated, otherwise one.
// One of `up_updates` covers either part, or both.
struct Mlp {
  std::vector<Linear> ups;
  Linear down;
  Activation activation;
  std::vector<Update> up_updates = {}, down_updates = {};
  bool joined = false;  // whether `ups` are the halves of one [2F, H] matrix
};

}  // namespace moe
