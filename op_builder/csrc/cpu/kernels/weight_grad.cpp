// Weight gradients. A group's rows are the depth of its product, and a table lists them across all pieces, so
// nothing is gathered or concatenated and each gradient is rounded and written once.
#include "kernels.h"
#include "store_sink.h"

namespace moe {
namespace {

template <typename T>
void list_rows(const Factor& factor, const Routes& routes, int64_t group, std::vector<const T*>& table) {
  const int64_t begin = routes.groups.starts[group], end = routes.groups.starts[group + 1];
  if (factor.gathered) return list_tokens(factor.values, routes, begin, end, table);
  for (int64_t row = begin; row < end; ++row) table.push_back(factor.values.row<T>(row));
}

}  // namespace

void weight_grad(Dtype dtype, const std::vector<Term>& terms, const View& output) {
  with_type(dtype, [&](auto element) {
    using T = decltype(element);
    const int64_t out = terms[0].grad.values.columns;
    int64_t rows = 0;
    for (const Term& term : terms) rows += term.routes.groups.rows();
    // The products point into these tables, which therefore must not move.
    std::vector<const T*> grads, inputs;
    grads.reserve(rows + 1);
    inputs.reserve(rows + 1);

    std::vector<Product<T>> products;
    products.reserve(terms[0].routes.groups.count());
    for (int64_t group = 0; group < terms[0].routes.groups.count(); ++group) {
      const int64_t start = grads.size();
      for (const Term& term : terms) {
        list_rows(term.grad, term.routes, group, grads);
        list_rows(term.inputs, term.routes, group, inputs);
      }
      products.emplace_back(Region{group, group * out, out, 0, output.columns}, grads.size() - start,
                            Operand<T>::listed(grads.data() + start, false),
                            Operand<T>::listed(inputs.data() + start, false));
    }
    multiply_in_parallel(products, StoreSink<T>(output));
  });
}

}  // namespace moe
