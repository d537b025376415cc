// The kernels, over plain pointers. They trust their arguments, which the bindings check.
// The letters and meanings are those of ds_moe_npu/kernels/indices.py and interface.py. Results come last.
#pragma once

#include "../types.h"

namespace moe {

// False, with nothing valid written, if an id is negative or a group has another size. Ids past the groups are dropped.
template <typename Id>
bool sort_slots(const Id* ids, int64_t slots, const Groups& groups, int32_t* row_of_slot, int32_t* slot_of_row);

// These two views count bytes, so that any dtype can be gathered.
void permute(const View& tokens, const int32_t* slot_of_row, int32_t choices, const View& rows);

// `slot_weights` may be null.
void unpermute(Dtype dtype, const View& rows, const int32_t* row_of_slot, const float* slot_weights, int64_t choices,
               const View& output);

// Here and in `mlp_backward`, the gradients of dropped slots are left as they are.
void unpermute_backward(Dtype dtype, const View& grad, const View& rows, const Routes& routes, const View& grad_rows,
                        float* grad_weights);

void activate(Dtype dtype, const View& pre, Activation activation, const View& hidden);

void activate_backward(Dtype dtype, const View& grad, const View& pre, Activation activation, const View& grad_pre);

void grouped_matmul(Dtype dtype, const View& rows, const Groups& groups, const Linear& linear, bool backward,
                    const View& output);

// The layout is that of ds_moe_npu/kernels/packed.py, with all experts' rows one after another. The weights of a group
// without rows are not written.
void unpack(Dtype dtype, const View& codes, const View& scales, const Groups& groups, const View& weights);

// `grouped_matmul` with packed weights, as `unpack` takes them. `biases` [G, out] may have no data.
void packed_matmul(Dtype dtype, const View& rows, const Groups& groups, const View& codes, const View& scales,
                   const View& biases, const View& output);

// One factor of a weight gradient, for one piece: its rows, or if `gathered` the tokens that they come from.
struct Factor {
  View values;
  bool gathered;
};

struct Term {
  Routes routes;
  Factor grad, inputs;
};

// Each group's grad.T @ inputs, summed over the terms: [G * out, in].
void weight_grad(Dtype dtype, const std::vector<Term>& terms, const View& output);

// `pre` may have no data, and is not kept then. `hidden` [N, F] is times the routing weights.
void mlp_up(Dtype dtype, const View& tokens, const Routes& routes, const Mlp& mlp, const View& pre, const View& hidden);

void mlp_backward(Dtype dtype, const View& grad_output, const View& pre, const Routes& routes, const Mlp& mlp,
                  const View& grad_pre, const View& hidden, const View& grad_tokens, float* grad_weights);

// Each token's sum of its rows' `grouped_matmul`, without storing those. `rows` holds the inputs of the `count`
// linears side by side. Biases are added going forward, times the routing weight.
void matmul_sum(Dtype dtype, const View& rows, const Routes& routes, const Linear* linears, int64_t count,
                const std::vector<Update>& updates, bool backward, const View& output);

// Appends the address of the token of each row from `begin` up to `end`.
template <typename T>
void list_tokens(const View& tokens, const Routes& routes, int64_t begin, int64_t end, std::vector<const T*>& table) {
  for (int64_t row = begin; row < end; ++row) table.push_back(tokens.row<T>(routes.token(row)));
}

}  // namespace moe
