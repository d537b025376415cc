// The Python module. Each function checks its arguments, allocates the results and runs a kernel without the GIL.
#include <optional>
#include <tuple>

#include "../host.h"
#include "../simd/simd.h"
#include "arguments.h"

namespace moe::bound {
namespace {

template <typename Kernel>
void without_gil(const Kernel& kernel) {
  const py::gil_scoped_release released;
  kernel();
}

Tensor zeros_like_weights(const Tensor& slot_weights) {
  Tensor zeros = allocate(slot_weights.sizes(), at::kFloat);
  std::fill_n(zeros.data_ptr<float>(), zeros.numel(), 0.0f);
  return zeros;
}

template <typename Id>
bool sort_ids(const Tensor& ids, const Groups& groups, const Tensor& row_of_slot, const Tensor& slot_of_row) {
  Call call(ids);
  const Id* values = call.array<Id>(ids, "ids", {kAny, kAny});
  const py::gil_scoped_release released;
  return moe::sort_slots(values, ids.numel(), groups, row_of_slot.data_ptr<int32_t>(), slot_of_row.data_ptr<int32_t>());
}

std::tuple<Tensor, Tensor> sort_slots(const Tensor& ids, const Sizes& sizes) {
  const Groups groups = groups_of(sizes);
  MOE_REQUIRE(ids.numel() <= kMaxSlots, "there must be fewer than 2^31 slots");
  MOE_REQUIRE(groups.rows() <= ids.numel(), "sizes add up to ", groups.rows(), ", but there are ", ids.numel(), " ids");
  const Tensor row_of_slot = allocate(ids.sizes(), at::kInt), slot_of_row = allocate({groups.rows()}, at::kInt);
  const auto sort = ids.scalar_type() == at::kInt ? sort_ids<int32_t> : sort_ids<int64_t>;
  MOE_REQUIRE(sort(ids, groups, row_of_slot, slot_of_row),
              "ids must not be negative, and sizes must say how often each one below ", groups.count(), " occurs");
  return {row_of_slot, slot_of_row};
}

Tensor permute(const Tensor& tokens, const Tensor& slot_of_row, int64_t choices) {
  Call call(tokens);
  const View from = call.matrix(tokens, "tokens");
  const int32_t* slots = call.slots(slot_of_row, kAny, from.rows, choices);
  const Tensor rows = call.result(slot_of_row.numel(), from.columns);
  const auto bytes = [size = tokens.element_size()](View view) {
    return View{view.data, view.rows, view.columns * size, view.stride * size};
  };
  without_gil([&] { moe::permute(bytes(from), slots, choices, bytes(view_of(rows))); });
  return rows;
}

Tensor unpermute(const Tensor& rows, const Tensor& row_of_slot, const std::optional<Tensor>& slot_weights) {
  Call call(rows);
  const View from = call.matrix(rows, "rows");
  const int32_t* indices = call.array<int32_t>(row_of_slot, "row_of_slot", {kAny, kAny});
  MOE_REQUIRE(std::all_of(indices, indices + row_of_slot.numel(), [](int32_t row) { return row >= 0; }),
              "row_of_slot holds a negative row");
  const float* weights = slot_weights ? call.array<float>(*slot_weights, "slot_weights", row_of_slot.sizes()) : nullptr;
  const Tensor output = call.result(row_of_slot.size(0), from.columns);
  without_gil([&] { moe::unpermute(call.dtype(), from, indices, weights, row_of_slot.size(1), view_of(output)); });
  return output;
}

std::tuple<Tensor, Tensor> unpermute_backward(const Tensor& grad, const Tensor& rows, const Tensor& slot_of_row,
                                              const Tensor& slot_weights) {
  Call call(rows);
  const View values = call.matrix(rows, "rows"), upstream = call.matrix(grad, "grad", kAny, values.columns);
  const Routes routes = call.routes(slot_weights, slot_of_row, groups_of({values.rows}), upstream.rows);
  const Tensor grad_rows = call.result(values.rows, values.columns), grad_weights = zeros_like_weights(slot_weights);
  without_gil([&] {
    moe::unpermute_backward(call.dtype(), upstream, values, routes, view_of(grad_rows), grad_weights.data_ptr<float>());
  });
  return {grad_rows, grad_weights};
}

Tensor activate(const Tensor& pre, const std::string& function, bool gated, bool gate_last) {
  Call call(pre);
  const Activation activation = activation_of(function, gated, gate_last);
  const View values = call.matrix(pre, "pre");
  const Tensor hidden = call.result(values.rows, width_of(values.columns, activation));
  without_gil([&] { moe::activate(call.dtype(), values, activation, view_of(hidden)); });
  return hidden;
}

Tensor activate_backward(const Tensor& grad, const Tensor& pre, const std::string& function, bool gated,
                         bool gate_last) {
  Call call(pre);
  const Activation activation = activation_of(function, gated, gate_last);
  const View values = call.matrix(pre, "pre");
  const View upstream = call.matrix(grad, "grad", values.rows, width_of(values.columns, activation));
  const Tensor grad_pre = call.result(values.rows, values.columns);
  without_gil([&] { moe::activate_backward(call.dtype(), upstream, values, activation, view_of(grad_pre)); });
  return grad_pre;
}

Tensor grouped_matmul(const Tensor& rows, const Sizes& sizes, py::handle weight, py::handle bias, bool backward) {
  Call call(rows);
  MOE_REQUIRE(!backward || bias.is_none(), "the backward product takes no bias");
  const Groups groups = groups_of(sizes);
  const View from = call.matrix(rows, "rows", groups.rows());
  const Linear linear =
      call.linear(weight, bias, groups, backward ? from.columns : kAny, backward ? kAny : from.columns);
  const Tensor output = call.result(from.rows, backward ? linear.in : linear.out);
  without_gil([&] { moe::grouped_matmul(call.dtype(), from, groups, linear, backward, view_of(output)); });
  return output;
}

struct Packed {
  View codes, scales;  // with all groups' rows one after another
  int64_t in, out;
};

Packed packed_of(Call& call, const Tensor& codes, const Tensor& scales, const Groups& groups) {
  const int8_t* bytes = call.array<int8_t>(codes, "codes", {groups.count(), kAny, kAny});
  check(scales, "scales", scales.scalar_type(), {groups.count(), kAny, kAny});
  const int64_t in = codes.size(1), width = codes.size(2), out = scales.size(2);
  MOE_REQUIRE(codes.numel() > 0 && scales.numel() > 0 && in % scales.size(1) == 0 &&
                  (width == out || width == ceil_div(out, 2)),
              "codes of shape ", codes.sizes(), " do not fit scales of shape ", scales.sizes());
  const View rows{const_cast<int8_t*>(bytes), groups.count() * in, width, width};
  return {rows, call.matrix(scales.flatten(0, 1), "scales"), in, out};
}

Tensor unpack(const Tensor& codes, const Tensor& scales, const Sizes& sizes) {
  Call call(scales);
  const Groups groups = groups_of(sizes);
  const Packed packed = packed_of(call, codes, scales, groups);
  const Tensor weights = allocate({groups.count(), packed.in, packed.out}, scales.scalar_type());
  const View to{weights.data_ptr(), packed.codes.rows, packed.out, packed.out};
  without_gil([&] { moe::unpack(call.dtype(), packed.codes, packed.scales, groups, to); });
  return weights;
}

Tensor packed_matmul(const Tensor& rows, const Sizes& sizes, const Tensor& codes, const Tensor& scales,
                     const std::optional<Tensor>& bias) {
  Call call(rows);
  const Groups groups = groups_of(sizes);
  const Packed packed = packed_of(call, codes, scales, groups);
  const View from = call.matrix(rows, "rows", groups.rows(), packed.in);
  const View biases = bias ? call.matrix(*bias, "bias", groups.count(), packed.out) : View{};
  const Tensor output = call.result(from.rows, packed.out);
  without_gil(
      [&] { moe::packed_matmul(call.dtype(), from, groups, packed.codes, packed.scales, biases, view_of(output)); });
  return output;
}

// Each piece is (grad, inputs, sizes, slot_of_row, choices); the last two matter only if a factor is gathered.
Tensor weight_grad(const std::vector<py::tuple>& pieces, bool gather_grad, bool gather_inputs) {
  MOE_REQUIRE(!pieces.empty(), "a weight gradient needs at least one piece");
  Call call(pieces[0][0].cast<Tensor>());
  std::vector<Term> terms;
  int64_t count = kAny, out = kAny, in = kAny;
  for (const py::tuple& piece : pieces) {
    Routes routes{groups_of(piece[2].cast<Sizes>())};
    const int64_t rows = routes.groups.rows();
    MOE_REQUIRE(count == kAny || count == routes.groups.count(), "the pieces must have the same number of groups");
    const View grad = call.matrix(piece[0].cast<Tensor>(), "grad", gather_grad ? kAny : rows, out);
    const View inputs = call.matrix(piece[1].cast<Tensor>(), "rows", gather_inputs ? kAny : rows, in);
    if (gather_grad || gather_inputs) {
      const int64_t tokens = std::min(gather_grad ? grad.rows : kMaxSlots, gather_inputs ? inputs.rows : kMaxSlots);
      routes.choices = piece[4].cast<int32_t>();
      routes.slot_of_row = call.slots(piece[3].cast<Tensor>(), rows, tokens, routes.choices);
    }
    count = routes.groups.count(), out = grad.columns, in = inputs.columns;
    terms.push_back({std::move(routes), {grad, gather_grad}, {inputs, gather_inputs}});
  }
  const Tensor output = allocate({count, out, in}, pieces[0][0].cast<Tensor>().scalar_type());
  without_gil([&] { moe::weight_grad(call.dtype(), terms, {output.data_ptr(), count * out, in, in}); });
  return output;
}

std::tuple<Tensor, std::optional<Tensor>, std::vector<Tensor>> mlp_up(const Tensor& tokens, const Tensor& slot_weights,
                                                                      const Tensor& slot_of_row, const Sizes& sizes,
                                                                      const py::tuple& form, bool keep) {
  Call call(tokens);
  const View from = call.matrix(tokens, "tokens");
  const Routes routes = call.sorted_routes(slot_weights, slot_of_row, sizes, from.rows);
  const Mlp mlp = call.mlp(form, routes.groups, from.columns);
  const int64_t rows = routes.groups.rows(), width = mlp.down.in;
  std::optional<Tensor> pre;
  if (keep) pre = call.result(rows, mlp.ups.size() * width);
  const Tensor hidden = call.result(rows, width);
  without_gil([&] { moe::mlp_up(call.dtype(), from, routes, mlp, pre ? view_of(*pre) : View{}, view_of(hidden)); });
  return {hidden, pre, {call.thin().begin(), call.thin().begin() + mlp.up_updates.size()}};
}

// `projection` is the named tuple `Projection`.
Tensor mlp_down(const Tensor& hidden, const Tensor& slot_weights, const Tensor& slot_of_row, const Sizes& sizes,
                const py::tuple& projection) {
  Call call(hidden);
  const Routes routes = call.sorted_routes(slot_weights, slot_of_row, sizes, slot_weights.size(0));
  const View from = call.matrix(hidden, "hidden", routes.groups.rows());
  const Linear down = call.linear(projection[0], projection[1], routes.groups, kAny, from.columns);
  std::vector<Update> updates;
  call.add_updates(projection[2], routes.groups, down, 0, updates);
  const Tensor output = call.result(slot_weights.size(0), down.out);
  without_gil([&] { moe::matmul_sum(call.dtype(), from, routes, &down, 1, updates, false, view_of(output)); });
  return output;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, std::vector<Tensor>> mlp_backward(
    const Tensor& grad_output, const Tensor& pre, const Tensor& slot_weights, const Tensor& slot_of_row,
    const Sizes& sizes, const py::tuple& form) {
  Call call(pre);
  const View upstream = call.matrix(grad_output, "grad_output");
  const Routes routes = call.sorted_routes(slot_weights, slot_of_row, sizes, upstream.rows);
  const Mlp mlp = call.mlp(form, routes.groups, upstream.columns);
  const View values = call.matrix(pre, "pre", routes.groups.rows(), mlp.ups.size() * mlp.down.in);
  const Tensor grad_pre = call.result(values.rows, values.columns), hidden = call.result(values.rows, mlp.down.in);
  const Tensor grad_tokens = call.result(upstream.rows, upstream.columns);
  const Tensor grad_weights = zeros_like_weights(slot_weights);
  without_gil([&] {
    moe::mlp_backward(call.dtype(), upstream, values, routes, mlp, view_of(grad_pre), view_of(hidden),
                      view_of(grad_tokens), grad_weights.data_ptr<float>());
  });
  return {grad_tokens, grad_weights, grad_pre, hidden, call.thin()};
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.attr("instruction_set") = kInstructionSet;
  module.def("has_matrix_unit", has_matrix_unit);
  module.def("sort_slots", sort_slots);
  module.def("permute", permute);
  module.def("unpermute", unpermute);
  module.def("unpermute_backward", unpermute_backward);
  module.def("activate", activate);
  module.def("activate_backward", activate_backward);
  module.def("grouped_matmul", grouped_matmul);
  module.def("unpack", unpack);
  module.def("packed_matmul", packed_matmul);
  module.def("weight_grad", weight_grad);
  module.def("mlp_up", mlp_up);
  module.def("mlp_down", mlp_down);
  module.def("mlp_backward", mlp_backward);
}

}  // namespace moe::bound
