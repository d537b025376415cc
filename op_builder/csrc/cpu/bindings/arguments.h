// Checking Python's arguments and turning them into the views that the kernels trust.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <limits>
#include <stdexcept>
#include <string>

#include "../kernels/kernels.h"
#include "../pages.h"

// Python sees a ValueError.
#define MOE_REQUIRE(condition, ...) \
  if (!(condition)) throw std::invalid_argument(c10::str(__VA_ARGS__))

namespace moe {

namespace py = pybind11;
using at::Tensor;
using Sizes = std::vector<int64_t>;

constexpr int64_t kAny = -1, kMaxSlots = std::numeric_limits<int32_t>::max();

// Whether only torch's dispatcher knows the tensor's values, as for a subclass that wraps another tensor.
inline bool is_indirect(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kKeys({Key::Python, Key::Functionalize, Key::FuncTorchGradWrapper,
                                       Key::FuncTorchBatched, Key::Batched, Key::Negative, Key::ZeroTensor});
  return tensor.key_set().has_any(kKeys);
}

inline void check(const Tensor& tensor, const char* name, at::ScalarType type, at::IntArrayRef shape) {
  MOE_REQUIRE(tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided, name,
              " must be a dense CPU tensor");
  MOE_REQUIRE(tensor.scalar_type() == type, name, " has dtype ", tensor.scalar_type(), ", expected ", type);
  const at::IntArrayRef sizes = tensor.sizes();
  bool fits = sizes.size() == shape.size();
  for (size_t dim = 0; fits && dim < shape.size(); ++dim) fits = shape[dim] == kAny || shape[dim] == sizes[dim];
  MOE_REQUIRE(fits, name, " has shape ", sizes, ", expected ", shape, " (-1: any size)");
  // Sharding frees a parameter's storage and keeps its shape.
  MOE_REQUIRE(tensor.numel() == 0 || is_indirect(tensor) ||
                  (tensor.has_storage() && tensor.storage().nbytes() > 0 && tensor.storage().data()),
              name, " has no data");
}

inline Groups groups_of(const Sizes& sizes) {
  Groups groups{{0}};
  groups.starts.reserve(sizes.size() + 1);
  for (const int64_t size : sizes) {
    MOE_REQUIRE(size >= 0 && size <= kMaxSlots - groups.rows(), "a group has ", size,
                " rows, but sizes must be at least 0 and add up to less than 2^31");
    groups.starts.push_back(groups.rows() + size);
  }
  return groups;
}

inline Activation activation_of(const std::string& name, bool gated, bool gate_last) {
  const std::pair<const char*, Function> functions[] = {{"silu", Function::kSilu},
                                                        {"gelu", Function::kGelu},
                                                        {"gelu_tanh", Function::kGeluTanh},
                                                        {"relu", Function::kRelu},
                                                        {"relu_squared", Function::kReluSquared}};
  for (const auto& [known, function] : functions) {
    if (name == known) return {function, gated, gate_last};
  }
  throw std::invalid_argument("there is no kernel for the activation '" + name + "'");
}

// The width of the hidden rows.
inline int64_t width_of(int64_t pre_width, Activation activation) {
  MOE_REQUIRE(!activation.gated || pre_width % 2 == 0, "a gated activation needs an even width, not ", pre_width);
  return activation.gated ? pre_width / 2 : pre_width;
}

// Past the dispatcher, since a dispatch mode may answer with a wrapper, or with a tensor that it has cached.
inline Tensor allocate(at::IntArrayRef shape, at::ScalarType type) {
  Tensor tensor = at::detail::empty_cpu(shape, type);
  prefer_huge_pages(tensor.data_ptr(), tensor.nbytes());
  return tensor;
}

// Of a matrix whose rows are known to be contiguous.
inline View view_of(const Tensor& matrix) {
  return {matrix.data_ptr(), matrix.size(0), matrix.size(1), matrix.stride(0)};
}

// The arguments of one call. It keeps their tensors, and the copies of those with awkward strides, alive.
class Call {
 public:
  explicit Call(const Tensor& first) : type_(first.scalar_type()) {}

  Dtype dtype() const {
    MOE_REQUIRE(type_ == at::kFloat || type_ == at::kBFloat16 || type_ == at::kHalf, "there are no kernels for dtype ",
                type_);
    return type_ == at::kFloat ? Dtype::kFp32 : type_ == at::kBFloat16 ? Dtype::kBf16 : Dtype::kFp16;
  }

  Tensor result(int64_t rows, int64_t columns) const { return allocate({rows, columns}, type_); }

  View matrix(const Tensor& tensor, const char* name, int64_t rows = kAny, int64_t columns = kAny) {
    check(tensor, name, type_, {rows, columns});
    return view_of(keep(tensor.stride(1) == 1 ? tensor : tensor.contiguous(), name));
  }

  template <typename Value>
  const Value* array(const Tensor& tensor, const char* name, at::IntArrayRef shape) {
    check(tensor, name, c10::CppTypeToScalarType<Value>::value, shape);
    return static_cast<const Value*>(keep(tensor.contiguous(), name).data_ptr());
  }

  const int32_t* slots(const Tensor& slot_of_row, int64_t rows, int64_t tokens, int64_t choices) {
    MOE_REQUIRE(choices >= 0 && choices <= kMaxSlots / std::max<int64_t>(tokens, 1),
                "there must be fewer than 2^31 slots");
    const int32_t* slots = array<int32_t>(slot_of_row, "slot_of_row", {rows});
    for (int64_t row = 0, count = slot_of_row.numel(); row < count; ++row) {
      MOE_REQUIRE(slots[row] >= 0 && slots[row] < tokens * choices, "slot_of_row holds ", slots[row],
                  ", but there are ", tokens * choices, " slots");
    }
    return slots;
  }

  Routes routes(const Tensor& slot_weights, const Tensor& slot_of_row, Groups groups, int64_t tokens) {
    const float* weights = array<float>(slot_weights, "slot_weights", {tokens, kAny});
    const int64_t choices = slot_weights.size(1);
    const int32_t* slot = slots(slot_of_row, groups.rows(), tokens, choices);
    return {std::move(groups), slot, weights, static_cast<int32_t>(choices)};
  }

  // Routes whose groups are also in the order that `matmul_sum` relies on.
  Routes sorted_routes(const Tensor& slot_weights, const Tensor& slot_of_row, const Sizes& sizes, int64_t tokens) {
    Routes found = routes(slot_weights, slot_of_row, groups_of(sizes), tokens);
    const Sizes& starts = found.groups.starts;
    for (int64_t group = 0; group < found.groups.count(); ++group) {
      MOE_REQUIRE(std::is_sorted(found.slot_of_row + starts[group], found.slot_of_row + starts[group + 1]),
                  "slot_of_row must ascend within each group");
    }
    return found;
  }

  // Only the groups that have rows are looked at, which in decoding are few. If none has, the first gives the shape.
  Linear linear(py::handle weight, py::handle bias, const Groups& groups, int64_t out, int64_t in,
                const char* name = "weight") {
    MOE_REQUIRE(!weight.is_none(), name, " must be a tensor or a list of tensors");
    Linear linear{out, in, std::vector<Weight>(groups.count())};
    const int64_t bytes = c10::elementSize(type_);
    const auto add_weights = [&](const Tensor& tensor, bool whole, int64_t begin, int64_t end) {
      const int64_t shape[] = {groups.count(), linear.out, linear.in};
      check(tensor, name, type_, at::IntArrayRef(shape).slice(!whole));
      const at::IntArrayRef given = tensor.strides().slice(whole);
      const Tensor& usable = borrow(tensor, given[0] == 1 || given[1] == 1 || tensor.numel() == 0, name);
      const at::IntArrayRef sizes = usable.sizes(), strides = usable.strides();
      linear.out = sizes[whole], linear.in = sizes[whole + 1];
      const char* data = static_cast<const char*>(usable.data_ptr());
      for (int64_t group = begin; group < end; ++group) {
        linear.groups[group] = {data + (group - begin) * strides[0] * bytes, strides[whole], strides[whole + 1]};
      }
    };
    const auto add_biases = [&](const Tensor& tensor, bool whole, int64_t begin, int64_t end) {
      const int64_t shape[] = {groups.count(), linear.out};
      check(tensor, "bias", type_, at::IntArrayRef(shape).slice(!whole));
      const Tensor& usable = borrow(tensor, tensor.strides().back() == 1, "bias");
      const char* data = static_cast<const char*>(usable.data_ptr());
      const int64_t stride = usable.strides()[0] * bytes;
      for (int64_t group = begin; group < end; ++group) linear.groups[group].bias = data + (group - begin) * stride;
    };
    for_each_tensor(weight, name, groups, add_weights);
    if (!bias.is_none()) for_each_tensor(bias, "bias", groups, add_biases);
    return linear;
  }

  // From the named tuple `MLP`.
  Mlp mlp(const py::tuple& form, const Groups& groups, int64_t hidden_size) {
    const py::tuple ups = form[0], down = form[1], function = form[2];
    const Activation activation =
        activation_of(function[0].cast<std::string>(), function[1].cast<bool>(), function[2].cast<bool>());
    MOE_REQUIRE(ups.size() == 1 || (ups.size() == 2 && activation.gated),
                "an MLP has one up projection, or two if gated");
    MOE_REQUIRE(hidden_size > 0, "an MLP needs a hidden size of at least 1");
    std::vector<Linear> parts;
    std::vector<Update> up_updates, down_updates;
    for (const py::handle item : ups) {
      const py::tuple up = item.cast<py::tuple>();
      parts.push_back(linear(up[0], up[1], groups, parts.empty() ? kAny : parts[0].out, hidden_size));
      add_updates(up[2], groups, parts.back(), (parts.size() - 1) * parts[0].out, up_updates);
    }
    const bool joined = parts.size() == 1 && activation.gated;
    if (joined) {
      const int64_t width = parts[0].out = width_of(parts[0].out, activation), bytes = width * c10::elementSize(type_);
      parts.push_back(parts[0]);
      for (Weight& weight : parts[1].groups) {
        if (weight.data) weight.data = static_cast<const char*>(weight.data) + bytes * weight.out_stride;
        if (weight.bias) weight.bias = static_cast<const char*>(weight.bias) + bytes;
      }
    }
    Linear last = linear(down[0], down[1], groups, hidden_size, parts[0].out);
    add_updates(down[2], groups, last, 0, down_updates);
    return {std::move(parts), std::move(last), activation, std::move(up_updates), std::move(down_updates), joined};
  }

  // What the kernels write into each `Update::thin`, in the order of the projections.
  const std::vector<Tensor>& thin() const { return thin_; }

  // From the named tuples `LoRA` of a layer whose outputs start at `column`.
  void add_updates(const py::object& forms, const Groups& groups, const Linear& layer, int64_t column,
                   std::vector<Update>& updates) {
    for (const py::handle item : forms) {
      const py::tuple form = item.cast<py::tuple>();
      Linear first = linear(form[0], py::none(), groups, kAny, layer.in, "a LoRA's A");
      Linear second = linear(form[1], py::none(), groups, layer.out, first.out, "a LoRA's B");
      const View thin = view_of(thin_.emplace_back(result(groups.rows(), first.out)));
      updates.push_back({std::move(first), std::move(second), form[2].cast<float>(), column, thin});
    }
  }

 private:
  // Calls add(tensor, whole, begin, end) once for a tensor of all groups, or for each listed one that is needed.
  // Holding the Python objects keeps the tensors alive, and costs far less than counting references to each.
  template <typename Add>
  void for_each_tensor(py::handle stack, const char* name, const Groups& groups, const Add& add) {
    const py::object& held = held_.emplace_back(py::reinterpret_borrow<py::object>(stack));
    if (THPVariable_Check(stack.ptr())) return add(THPVariable_Unpack(stack.ptr()), true, 0, groups.count());
    const py::tuple items(held);  // a copy, since another thread may change a list
    held_.push_back(items);
    const int64_t count = items.size();
    MOE_REQUIRE(count == groups.count() && count > 0, name, " lists ", count, " tensors for ", groups.count(),
                " groups");
    for (int64_t group = 0; group < count; ++group) {
      if (groups.size(group) == 0 && (group > 0 || groups.rows() > 0)) continue;
      PyObject* item = PyTuple_GET_ITEM(items.ptr(), group);
      MOE_REQUIRE(THPVariable_Check(item), name, " must be a tensor or a list of tensors");
      add(THPVariable_Unpack(item), false, group, group + 1);
    }
  }

  // A tensor that is held already, if the kernels can read it as it is, and otherwise a copy.
  const Tensor& borrow(const Tensor& tensor, bool strides_fit, const char* name) {
    return strides_fit && !is_indirect(tensor) ? tensor : keep(tensor.clone(at::MemoryFormat::Contiguous), name);
  }

  // Every other tensor that a kernel reads passes here. A wrapper that only defers its values, such as the result of a
  // functional collective, gives them to a copy.
  const Tensor& keep(Tensor tensor, const char* name) {
    if (is_indirect(tensor)) tensor = tensor.clone(at::MemoryFormat::Contiguous);
    MOE_REQUIRE(!is_indirect(tensor), name, " has no data of its own: it is a wrapper, such as a DTensor or a ",
                "quantised or fake tensor. Pass a plain tensor, for instance from to_local() or dequantize().");
    return kept_.emplace_back(std::move(tensor));
  }

  const at::ScalarType type_;
  std::vector<Tensor> kept_, thin_;
  std::vector<py::object> held_;
};

}  // namespace moe
