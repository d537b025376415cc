// What CANN's permute operators require. They read out of bounds or fail obscurely on anything else.
#pragma once

#include <ATen/core/Tensor.h>
#include <acl/acl_base.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>

#include <algorithm>
#include <initializer_list>

namespace ds_moe_npu {

constexpr int64_t kMostChoices = 512;
constexpr int64_t kMostSlots = (1 << 24) - 2;

// Check a matrix, and return it contiguous and in the plain format.
inline at::Tensor matrix(const char* name, at::Tensor tensor, const at::Tensor& beside,
                         std::initializer_list<at::ScalarType> types = {at::kFloat, at::kBFloat16, at::kHalf}) {
  TORCH_CHECK_VALUE(tensor.is_privateuseone(), name, " is on ", tensor.device(), ", but it should be on an NPU.");
  TORCH_CHECK_VALUE(tensor.device() == beside.device(), name, " is on ", tensor.device(), ", not ", beside.device(),
                    ".");
  TORCH_CHECK_VALUE(tensor.dim() == 2 && tensor.numel() > 0, name, " has shape ", tensor.sizes(),
                    ", but it should be a matrix that is not empty.");
  TORCH_CHECK_TYPE(std::find(types.begin(), types.end(), tensor.scalar_type()) != types.end(), name, " is ",
                   tensor.scalar_type(), ", but it should be one of ", c10::ArrayRef<at::ScalarType>(types), ".");
  // A wrapper that only defers its values, such as the result of a functional collective, gives them to a copy.
  constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::Python, c10::DispatchKey::Negative});
  if (tensor.key_set().has_any(kWrappers)) tensor = tensor.clone();
  TORCH_CHECK_VALUE(!tensor.key_set().has_any(kWrappers) && tensor.has_storage() && tensor.storage().data(), name,
                    " has no data of its own. Pass a plain tensor that is not freed, for instance from to_local().");
  // With torch_npu's internal formats switched on, a matmul may leave its result tiled.
  const int64_t format = at_npu::native::get_npu_format(tensor);
  const bool plain = format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW || format == ACL_FORMAT_NCDHW;
  return (plain ? tensor : at_npu::native::npu_format_cast(tensor, ACL_FORMAT_ND)).contiguous();
}

inline void check_shape(const char* name, const at::Tensor& tensor, at::IntArrayRef shape) {
  TORCH_CHECK_VALUE(tensor.sizes() == shape, name, " has shape ", tensor.sizes(), ", but it should be ", shape, ".");
}

// `slots` is [T, K], and `rows` of them are kept.
inline void check_slots(const at::Tensor& slots, int64_t rows) {
  TORCH_CHECK_VALUE(slots.size(1) <= kMostChoices && slots.numel() <= kMostSlots, "The slots have shape ",
                    slots.sizes(), ", but the limit is ", kMostChoices, " per token and ", kMostSlots, " in all.");
  TORCH_CHECK_VALUE(0 < rows && rows <= slots.numel(), "There are ", rows, " rows, but there should be 1 to ",
                    slots.numel(), ", the number of slots.");
}

}  // namespace ds_moe_npu
