// The kernels without torch, for a processor that is only emulated. test_builds.py writes one case to the standard
// input and reads the results from the standard output, as raw arrays in the order in which they appear here.
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "host.h"
#include "kernels/kernels.h"
#include "simd/simd.h"

namespace moe {

// Work is cut for three threads, and done by one.
int64_t thread_count() { return 3; }
void parallel_for(int64_t count, int64_t, const std::function<void(int64_t, int64_t)>& body) { body(0, count); }
bool has_matrix_unit() { return false; }
void matrix_unit_multiply(int64_t, int64_t, int64_t, const Bf16*, int64_t, const Bf16*, int64_t, float*, int64_t,
                          bool) {
  std::abort();
}
void release_matrix_unit() {}

}  // namespace moe

namespace {

using namespace moe;

// Filled with NaN, so that whatever a kernel leaves unwritten shows.
View blank(int64_t rows, int64_t columns, int64_t size) {
  static std::deque<std::vector<char>> memory;
  return {memory.emplace_back(rows * columns * size + 1, -1).data(), rows, columns, columns};
}

View input(int64_t rows, int64_t columns, int64_t size) {
  const View view = blank(rows, columns, size);
  if (std::fread(view.data, size, rows * columns, stdin) != static_cast<size_t>(rows * columns)) std::abort();
  return view;
}

int64_t number() { return *input(1, 1, 8).row<int64_t>(0); }

void output(std::initializer_list<View> views, int64_t size) {
  for (const View& view : views) std::fwrite(view.data, size, view.rows * view.columns, stdout);
}

// `count` of the outputs of a stack of weights, from `first` on.
Linear linear(const View& weights, const View& biases, int64_t size, int64_t first, int64_t count) {
  Linear part{count, weights.columns, {}};
  for (int64_t group = 0; group < biases.rows; ++group) {
    const int64_t row = group * biases.columns + first;
    part.groups.push_back({weights.row<char>(row * size), weights.columns, 1, biases.row<char>(0) + row * size});
  }
  return part;
}

}  // namespace

int main() {
  const Dtype dtype = static_cast<Dtype>(number());
  const Activation activation{static_cast<Function>(number()), number() != 0, number() != 0};
  const int64_t T = number(), K = number(), H = number(), F = number(), G = number();
  const int64_t size = dtype == Dtype::kFp32 ? 4 : 2, P = activation.gated ? 2 * F : F;
  Groups groups{{0}};
  for (int64_t group = 0; group < G; ++group) groups.starts.push_back(groups.rows() + number());
  const int64_t N = groups.rows();
  const View ids = input(T, K, 8), weights = input(T, K, 4), tokens = input(T, H, size), grad = input(T, H, size);
  const View up = input(G * P, H, size), up_bias = input(G, P, size);
  const View down = input(G * H, F, size), down_bias = input(G, H, size);
  const auto matrix = [&](int64_t rows, int64_t columns) { return blank(rows, columns, size); };
  std::puts(kInstructionSet);

  const View row_of_slot = blank(T, K, 4), slot_of_row = blank(N, 1, 4);
  if (!sort_slots(ids.row<int64_t>(0), T * K, groups, row_of_slot.row<int32_t>(0), slot_of_row.row<int32_t>(0)))
    return 1;
  const Routes routes{groups, slot_of_row.row<int32_t>(0), weights.row<float>(0), static_cast<int32_t>(K)};
  Mlp mlp{{}, linear(down, down_bias, size, 0, H), activation};
  for (int64_t first = 0; first < P; first += F) mlp.ups.push_back(linear(up, up_bias, size, first, F));

  for (const bool fused : {true, false}) {
    const View result = matrix(T, H), pre = matrix(N, P), hidden = matrix(N, F), grad_pre = matrix(N, P);
    const View grad_tokens = matrix(T, H), grad_up = matrix(G * P, H), grad_down = matrix(G * H, F);
    const View grad_weights = blank(T, K, 4);
    std::fill_n(grad_weights.row<float>(0), T * K, 0.0f);
    if (fused) {
      const View weighted = matrix(N, F);
      mlp_up(dtype, tokens, routes, mlp, pre, weighted);
      matmul_sum(dtype, weighted, routes, &mlp.down, 1, mlp.down_updates, false, result);
      mlp_backward(dtype, grad, pre, routes, mlp, grad_pre, hidden, grad_tokens, grad_weights.row<float>(0));
      weight_grad(dtype, {{routes, {grad_pre, false}, {tokens, true}}}, grad_up);
      weight_grad(dtype, {{routes, {grad, true}, {hidden, false}}}, grad_down);
    } else {
      const View rows = matrix(N, H), answers = matrix(N, H);
      const View grad_answers = matrix(N, H), grad_hidden = matrix(N, F), grad_rows = matrix(N, H);
      const Linear whole_up = linear(up, up_bias, size, 0, P);
      const auto bytes = [&](const View& view) { return View{view.data, view.rows, H * size, H * size}; };
      const auto unbiased = [](Linear layer) {
        for (Weight& weight : layer.groups) weight.bias = nullptr;
        return layer;
      };
      permute(bytes(tokens), routes.slot_of_row, K, bytes(rows));
      grouped_matmul(dtype, rows, groups, whole_up, false, pre);
      activate(dtype, pre, activation, hidden);
      grouped_matmul(dtype, hidden, groups, mlp.down, false, answers);
      unpermute(dtype, answers, row_of_slot.row<int32_t>(0), routes.slot_weights, K, result);
      unpermute_backward(dtype, grad, answers, routes, grad_answers, grad_weights.row<float>(0));
      grouped_matmul(dtype, grad_answers, groups, unbiased(mlp.down), true, grad_hidden);
      activate_backward(dtype, grad_hidden, pre, activation, grad_pre);
      grouped_matmul(dtype, grad_pre, groups, unbiased(whole_up), true, grad_rows);
      unpermute(dtype, grad_rows, row_of_slot.row<int32_t>(0), nullptr, K, grad_tokens);
      weight_grad(dtype, {{routes, {grad_pre, false}, {rows, false}}}, grad_up);
      weight_grad(dtype, {{routes, {grad_answers, false}, {hidden, false}}}, grad_down);
    }
    output({result, pre, grad_tokens, grad_up, grad_down}, size);
    output({grad_weights}, 4);
  }
}
