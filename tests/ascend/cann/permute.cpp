// The four permute operators, from their documentation.

#include <algorithm>
#include <numeric>

#include "opapi.h"

namespace {

using Shape = std::vector<int64_t>;

bool floats(const Tensor* tensor) {
  return tensor && tensor->sizes.size() == 2 && tensor->numel() > 0 && tensor->type != kInt32 && tensor->type != kInt64;
}

bool like(const Tensor* tensor, const Tensor* model, const Shape& shape) {
  return tensor && tensor->type == model->type && tensor->sizes == shape;
}

bool flat_indices(const Tensor* indices) { return indices && indices->type == kInt32 && indices->sizes.size() == 1; }

bool summable(const Tensor* rows, const Tensor* indices, int64_t k, const Tensor* tokens) {
  return floats(rows) && flat_indices(indices) && like(tokens, rows, {indices->numel() / k, rows->sizes[1]});
}

void sum(const Tensor* rows, const Tensor* indices, const Tensor* probs, int64_t k, const Tensor* out) {
  const int64_t width = rows->sizes[1];
  for (int64_t element = 0; element < out->numel(); ++element) {
    double total = 0;
    for (int64_t slot = element / width * k; slot < (element / width + 1) * k; ++slot) {
      const int64_t row = indices->get(slot);
      if (row < rows->sizes[0]) total += rows->get(row * width + element % width) * (probs ? probs->get(slot) : 1);
    }
    out->set(element, total);
  }
}

}  // namespace

extern "C" int aclnnMoeTokenPermuteGetWorkspaceSize(const Tensor* tokens, const Tensor* keys, int64_t wanted,
                                                    bool padded, const Tensor* out, const Tensor* indices,
                                                    uint64_t* bytes, void** executor) {
  const int64_t slots = keys->numel(), rows = wanted > 0 ? std::min(wanted, slots) : slots + wanted;
  const bool valid = floats(tokens) && !padded && like(out, tokens, {rows, tokens->sizes[1]}) &&
                     flat_indices(indices) && indices->numel() == slots && keys->sizes[0] == tokens->sizes[0];
  return plan("aclnnMoeTokenPermute", valid, bytes, executor, [=] {
    const int64_t width = tokens->sizes[1], k = slots / tokens->sizes[0];
    Shape order(slots);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [=](int64_t a, int64_t b) { return keys->get(a) < keys->get(b); });
    for (int64_t row = 0; row < slots; ++row) {
      indices->set(order[row], row);
      for (int64_t h = 0; row < rows && h < width; ++h)
        out->set(row * width + h, tokens->get(order[row] / k * width + h));
    }
  });
}

extern "C" int aclnnMoeTokenPermuteGradGetWorkspaceSize(const Tensor* grad, const Tensor* indices, int64_t k,
                                                        bool padded, const Tensor* out, uint64_t* bytes,
                                                        void** executor) {
  const bool valid = k > 0 && !padded && summable(grad, indices, k, out);
  return plan("aclnnMoeTokenPermuteGrad", valid, bytes, executor, [=] { sum(grad, indices, nullptr, k, out); });
}

extern "C" int aclnnMoeTokenUnpermuteGetWorkspaceSize(const Tensor* rows, const Tensor* indices, const Tensor* probs,
                                                      bool padded, const void*, const Tensor* out, uint64_t* bytes,
                                                      void** executor) {
  const int64_t k = probs ? probs->sizes.back() : 1;
  const bool valid = !padded && (!probs || floats(probs)) && summable(rows, indices, k, out);
  return plan("aclnnMoeTokenUnpermute", valid, bytes, executor, [=] { sum(rows, indices, probs, k, out); });
}

extern "C" int aclnnMoeTokenUnpermuteGradGetWorkspaceSize(const Tensor* rows, const Tensor* grad, const Tensor* indices,
                                                          const Tensor* probs, bool padded, const void*,
                                                          const Tensor* grad_rows, const Tensor* grad_probs,
                                                          uint64_t* bytes, void** executor) {
  const bool valid = !padded && floats(probs) && summable(rows, indices, probs->sizes[1], grad) &&
                     like(grad_rows, rows, rows->sizes) && like(grad_probs, probs, probs->sizes);
  return plan("aclnnMoeTokenUnpermuteGrad", valid, bytes, executor, [=] {
    const int64_t width = rows->sizes[1], k = probs->sizes[1];
    for (int64_t slot = 0; slot < indices->numel(); ++slot) {
      const int64_t row = indices->get(slot);
      double dot = 0;
      for (int64_t h = 0; row < rows->sizes[0] && h < width; ++h) {
        const double incoming = grad->get(slot / k * width + h);
        grad_rows->set(row * width + h, incoming * probs->get(slot));
        dot += incoming * rows->get(row * width + h);
      }
      grad_probs->set(slot, dot);
    }
  });
}

SECOND_PHASE(aclnnMoeTokenPermute)
SECOND_PHASE(aclnnMoeTokenPermuteGrad)
SECOND_PHASE(aclnnMoeTokenUnpermute)
SECOND_PHASE(aclnnMoeTokenUnpermuteGrad)
