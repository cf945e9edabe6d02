// The products on the CPU. Weights in bfloat16 are widened in registers, so they are read, and
// stored, at two bytes each. The results do not depend on the number of threads.

#include <cmath>

#include "optimized/linear/products.hpp"
#include "optimized/runtime/backend.hpp"
#include "optimized/simd/gemm.hpp"
#include "optimized/simd/threads.hpp"

namespace wkvlab::simd {
namespace {

using linear::Activation;

/// Beyond this many rows, arithmetic takes longer than memory, and the blocked product is faster.
constexpr Index kFewRows = 16;
constexpr Index kWeightsInTask = Index{1} << 17;
/// Where the weights lie by columns, a task takes this many inputs, and leaves partial sums.
constexpr Index kInputsInTask = 256;
/// The multiply-adds that take as long as fetching a weight from memory.
constexpr double kFetch = 24;

/// A range of the last axis of one row of an array [B,T,N].
Block row_of(const View& view, Index row, Columns range) {
  return {view, view.offset(row / view.shape[1], row % view.shape[1], range.first), 0, 1,
          range.count};
}

template <class T>
void finish(const linear::Product& product, Index row, Columns range, T* sums) {
  const auto apply = [&](auto f) { std::transform(sums, sums + range.count, sums, f); };
  if (product.activation == Activation::squared_relu) apply([](T x) { return x < 0 ? 0 : x * x; });
  if (product.activation == Activation::tanh) apply([](T x) { return std::tanh(x); });
  if (product.activation == Activation::sigmoid) apply([](T x) { return 1 / (1 + std::exp(-x)); });
  store(Rows<T>{sums, range.count}, row_of(product.y, row, range));
}

/// Any dtypes, strides and sizes.
template <class T>
void multiply_in_blocks(const linear::Product& product) {
  const bool by_rows = std::abs(product.weight.strides[1]) <= std::abs(product.weight.strides[0]);
  const View lines = by_rows ? product.weight : linear::transposed(product.weight);
  gemm::multiply<T>({.rows = product.rows(),
                     .columns = product.width(),
                     .depth = product.depth(),
                     .x = {gemm::Along::depth,
                           [&](Index row, Columns range, T* to) {
                             load(row_of(product.x, row, range), Rows<T>{to, range.count});
                           }},
                     .y = {by_rows ? gemm::Along::depth : gemm::Along::rows,
                           [&](Index line, Columns range, T* to) {
                             load(parameter_block(lines, line, range), Rows<T>{to, range.count});
                           }},
                     .store = [&](Index /*part*/, Index row, Columns range, T* sums) {
                       finish(product, row, range, sums);
                     }});
}

/// A product with a few rows, whose weights the vector routines can read where they lie.
template <class T>
class Streamed {
 public:
  static bool takes(const linear::Product& product) {
    const DType dtype = product.weight.dtype;
    return product.rows() <= kFewRows && product.weight.size() > 0 &&
           (dtype == dtype_of<T> || (dtype == DType::bfloat16 && std::is_same_v<T, float>)) &&
           (has_whole_lines(product.weight) || has_whole_lines(linear::transposed(product.weight)));
  }

  explicit Streamed(const linear::Product& product)
      : product_(product),
        by_rows_(has_whole_lines(product.weight)),
        lines_(by_rows_ ? product.weight : linear::transposed(product.weight)),
        share_(by_rows_ ? round_up(divide_up(kWeightsInTask, product.depth()), 4) : kInputsInTask),
        x_(product.rows() * product.depth()),
        sums_(by_rows_ ? 0 : tasks() * product.rows() * product.width()) {
    for (Index row = 0; row < product.rows(); ++row) {
      load(row_of(product.x, row, {0, product.depth()}),
           Rows<T>{&x_[row * product.depth()], product.depth()});
    }
  }

  Index tasks() const { return divide_up(lines_.shape[0], share_); }

  /// A task that has whole rows of the weights finishes its results, from sums of its own.
  Index scratch_bytes() const {
    if (!by_rows_) return 0;
    return product_.rows() * std::min(share_, product_.width()) * Index{sizeof(T)};
  }

  void run(const Routines<T>& vector, Index task, Arena scratch) {
    const Index rows = product_.rows();
    const Index width = product_.width();
    const Index depth = product_.depth();
    const Columns range = nth_range(task, share_, lines_.shape[0]);
    WeightLines weights{
        .data = lines_.as<char>() + lines_.offset(range.first) * size_of(lines_.dtype),
        .is_bfloat16 = lines_.dtype == DType::bfloat16,
        .count = range.count,
        .length = lines_.shape[1],
        .stride = lines_.strides[0]};
    if (by_rows_) {
      T* sums = scratch.take<T>(rows * range.count);
      vector.dot_lines(weights, rows, x_.data(), {sums, range.count});
      for (Index row = 0; row < rows; ++row) {
        simd::finish(product_, row, range, sums + row * range.count);
      }
      return;
    }

    std::array<Index, kInputsInTask> active;  // the inputs that are not zero in every row
    weights.count = 0;
    for (Index i = 0; i < range.count; ++i) {
      bool is_active = false;
      for (Index row = 0; row < rows; ++row) is_active |= x_[row * depth + range.first + i] != 0;
      active[weights.count] = i;
      weights.count += is_active ? 1 : 0;
    }
    vector.add_lines(weights, active.data(), rows, {&x_[range.first], depth},
                     {&sums_[task * rows * width], width});
  }

  void add_up_parts() {
    if (by_rows_) return;
    const Index results = product_.rows() * product_.width();
    for (Index part = results; part < std::ssize(sums_); part += results) {
      for (Index i = 0; i < results; ++i) sums_[i] += sums_[part + i];
    }
    for (Index row = 0; row < product_.rows(); ++row) {
      simd::finish(product_, row, {0, product_.width()}, &sums_[row * product_.width()]);
    }
  }

 private:
  static bool has_whole_lines(const View& matrix) {
    return matrix.strides[1] == 1 && matrix.shape[1] % routines<T>().lanes == 0;
  }

  const linear::Product& product_;
  bool by_rows_;
  View lines_;   ///< The weights, or their transpose: whichever has contiguous rows.
  Index share_;  ///< The lines in a task.
  std::vector<T> x_, sums_;
};

template <class T>
void multiply_as(const linear::Products& products) {
  std::vector<Streamed<T>> streamed;
  std::vector<std::pair<Index, Index>> tasks;  // which product, and which of its tasks
  streamed.reserve(products.size());
  double work = 0;
  Index scratch_bytes = 0;
  for (const linear::Product& product : products) {
    if (product.y.size() == 0) continue;
    if (!Streamed<T>::takes(product)) {
      multiply_in_blocks<T>(product);
      continue;
    }
    const Index count = streamed.emplace_back(product).tasks();
    for (Index task = 0; task < count; ++task) tasks.emplace_back(streamed.size() - 1, task);
    scratch_bytes = std::max(scratch_bytes, streamed.back().scratch_bytes());
    work += static_cast<double>(product.weight.size()) * (kFetch + product.rows());
  }
  const Routines<T>& vector = routines<T>();
  parallel_for(threads_for(work), std::ssize(tasks), scratch_bytes, [&](Index i, Arena scratch) {
    streamed[tasks[i].first].run(vector, tasks[i].second, scratch);
  });
  for (Streamed<T>& each : streamed) each.add_up_parts();
}

void multiply(const Call& call, const linear::Products& products, const Context& context) {
  if (context.dry_run) return;
  (call.dtype == DType::float64 ? multiply_as<double> : multiply_as<float>)(products);
}

Kernel kernel(std::string_view op) {
  return {.op = op, .run = linear::run_stages<multiply>, .name = "cpu", .rank = 10};
}

const Registration for_linear(host_backend(), kernel("linear"));
const Registration for_projections(host_backend(), kernel("rwkv7_projections"));

}  // namespace
}  // namespace wkvlab::simd
