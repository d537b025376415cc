// CANN's token permute, unpermute and their gradients. `TorchNpuPermute` in kernels/ascend/__init__.py describes them.

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "aclnn.h"
#include "checks.h"

namespace ds_moe_npu {
namespace {

using at::Tensor;
constexpr bool kPadded = false;
constexpr std::nullptr_t kRestoreShape = nullptr;

// `row_of_slot` as the operators take it: flat.
Tensor sorted_indices(const Tensor& row_of_slot, const Tensor& rows) {
  const Tensor checked = matrix("row_of_slot", row_of_slot, rows, {at::kInt});
  check_slots(checked, rows.size(0));
  return checked.view(-1);
}

std::tuple<Tensor, Tensor> permute(Tensor tokens, Tensor keys, int64_t rows) {
  tokens = matrix("tokens", tokens, tokens);
  keys = matrix("keys", keys, tokens, {at::kInt, at::kLong});
  check_shape("keys", keys, {tokens.size(0), keys.size(1)});
  check_slots(keys, rows);

  static const aclnn::Operator launch("aclnnMoeTokenPermute");
  const c10::DeviceGuard guard(tokens.device());
  const Tensor permuted = at::empty({rows, tokens.size(1)}, tokens.options());
  const Tensor indices = at::empty({keys.numel()}, keys.options().dtype(at::kInt));
  launch(tokens, keys, rows, kPadded, permuted, indices);
  return {permuted, indices.view(keys.sizes())};
}

Tensor permute_grad(Tensor grad, const Tensor& row_of_slot) {
  grad = matrix("grad", grad, grad);
  const Tensor indices = sorted_indices(row_of_slot, grad);

  static const aclnn::Operator launch("aclnnMoeTokenPermuteGrad");
  const c10::DeviceGuard guard(grad.device());
  const Tensor grad_tokens = at::empty({row_of_slot.size(0), grad.size(1)}, grad.options());
  launch(grad, indices, row_of_slot.size(1), kPadded, grad_tokens);
  return grad_tokens;
}

Tensor unpermute(Tensor rows, const Tensor& row_of_slot, Tensor weights) {
  rows = matrix("rows", rows, rows);
  weights = matrix("weights", weights, rows);
  const Tensor indices = sorted_indices(row_of_slot, rows);
  check_shape("weights", weights, row_of_slot.sizes());

  static const aclnn::Operator launch("aclnnMoeTokenUnpermute");
  const c10::DeviceGuard guard(rows.device());
  const Tensor tokens = at::empty({row_of_slot.size(0), rows.size(1)}, rows.options());
  launch(rows, indices, weights, kPadded, kRestoreShape, tokens);
  return tokens;
}

std::tuple<Tensor, Tensor> unpermute_grad(Tensor rows, Tensor grad, const Tensor& row_of_slot, Tensor weights) {
  rows = matrix("rows", rows, rows);
  grad = matrix("grad", grad, rows, {rows.scalar_type()});
  weights = matrix("weights", weights, rows);
  const Tensor indices = sorted_indices(row_of_slot, rows);
  check_shape("grad", grad, {row_of_slot.size(0), rows.size(1)});
  check_shape("weights", weights, row_of_slot.sizes());

  static const aclnn::Operator launch("aclnnMoeTokenUnpermuteGrad");
  const c10::DeviceGuard guard(rows.device());
  const Tensor grad_rows = at::empty(rows.sizes(), rows.options());
  const Tensor grad_weights = at::empty(weights.sizes(), weights.options());
  launch(rows, grad, indices, weights, kPadded, kRestoreShape, grad_rows, grad_weights);
  return {grad_rows, grad_weights};
}

}  // namespace
}  // namespace ds_moe_npu

// The GIL is released, because a call may wait for room in torch_npu's task queue.
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("permute", torch::wrap_pybind_function_no_gil(ds_moe_npu::permute));
  module.def("permute_grad", torch::wrap_pybind_function_no_gil(ds_moe_npu::permute_grad));
  module.def("unpermute", torch::wrap_pybind_function_no_gil(ds_moe_npu::unpermute));
  module.def("unpermute_grad", torch::wrap_pybind_function_no_gil(ds_moe_npu::unpermute_grad));
}
