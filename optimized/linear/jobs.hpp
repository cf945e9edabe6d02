// A list of products as one launch: each product gets a range of the blocks.
#pragma once

#include <string>

#include "optimized/gpu/backend.hpp"
#include "optimized/gpu/bounds.hpp"
#include "optimized/gpu/fast_math.hpp"
#include "optimized/gpu/overlap.hpp"
#include "optimized/linear/products.hpp"

namespace wkvlab::WKVLAB_TARGET::linear {

using namespace ::wkvlab::linear;  // NOLINT(google-build-using-namespace): the same op's names

template <class Sum>
WKVLAB_DEVICE Sum activate(Activation f, Sum x) {
  if (f == Activation::squared_relu) return x < 0 ? 0 : x * x;
  if (f == Activation::tanh) return std::tanh(x);
  return f == Activation::sigmoid ? fast_reciprocal(1 + fast_exp(-x)) : x;
}

/// A product whose arrays all hold T, in aligned packs of 16 bytes.
template <class T>
struct Job {
  const T *x, *weight;
  T* y;
  Index x_strides[2];
  Index weight_stride;  ///< Along whichever of its axes is not the contiguous one.
  int depth, width;
  bool by_columns;  ///< The weights that one input meets lie together, and not those of one result.
  Activation activation;
  int first_block;
  int lines_ahead;  ///< The weights' rows, or columns, that are asked of the cache early.
  int share;        ///< Of those, for each block.
};

template <class T>
struct Jobs {
  Job<T> at[kMostProducts];
  int count = 0, blocks = 0;
  int rows = 0, steps = 0;

  /// `blocks_of(product)` is for all the rows together.
  template <class Blocks>
  static Jobs of(const Products& products, Blocks blocks_of) {
    // Asking the cache for more is measured to hold up the short kernels that are still running.
    constexpr Index kBytesAhead = Index{12} << 20;
    const auto is_large = [](const Product& each) { return each.weight.bytes() > kBytesAhead / 3; };
    const Index large = std::max<Index>(std::ranges::count_if(products, is_large), 1);
    Jobs jobs{};
    for (const Product& product : products)
      jobs.add(product, blocks_of(product), kBytesAhead / large);
    return jobs;
  }

  void add(const Product& product, Index job_blocks, Index bytes_ahead) {
    const bool by_columns = !has_packed_rows(product.weight);
    const Index lines = by_columns ? product.depth() : product.width();
    const Index bytes = std::max<Index>(product.weight.bytes(), 1);
    // Of a large matrix by columns, most may never be read.
    const Index lines_ahead = bytes <= bytes_ahead ? lines
                              : by_columns         ? 0
                                                   : lines * bytes_ahead / bytes;
    const View& x = product.x;
    const bool is_one_step = x.shape[1] == 1;  // then the batch rows pass for steps
    rows = static_cast<int>(product.rows());
    steps = is_one_step ? rows : static_cast<int>(x.shape[1]);
    at[count++] = {.x = x.as<T>(),
                   .weight = product.weight.as<T>(),
                   .y = product.y.as<T>(),
                   .x_strides = {x.strides[0], x.strides[is_one_step ? 0 : 1]},
                   .weight_stride = product.weight.strides[by_columns ? 1 : 0],
                   .depth = static_cast<int>(product.depth()),
                   .width = static_cast<int>(product.width()),
                   .by_columns = by_columns,
                   .activation = product.activation,
                   .first_block = blocks,
                   .lines_ahead = static_cast<int>(lines_ahead),
                   .share = static_cast<int>(ceil_div(lines, std::max<Index>(job_blocks, 1)))};
    blocks += static_cast<int>(job_blocks);
  }

  /// This block's job, whose weights it asks the cache for. The inputs may not be ready yet.
  WKVLAB_DEVICE Job<T> begin() const {
    let_next_kernel_start();
    int mine = 0;
    WKVLAB_UNROLL
    for (int i = 1; i < kMostProducts; ++i) {
      if (i < count && static_cast<int>(blockIdx.x) >= at[i].first_block) mine = i;
    }
    const Job<T> job = at[mine];
    const int first = (static_cast<int>(blockIdx.x) - job.first_block) * job.share;
    const int bytes = (job.by_columns ? job.width : job.depth) * static_cast<int>(sizeof(T));
    WKVLAB_NO_UNROLL
    for (int i = thread_index(); i < job.share && first + i < job.lines_ahead; i += blockDim.x) {
      prefetch_range(job.weight + (first + i) * job.weight_stride, bytes);
    }
    return job;
  }

  WKVLAB_DEVICE const T* x_row(const Job<T>& job, int row) const {
    if (steps == rows) return job.x + row * job.x_strides[1];
    return job.x + row / steps * job.x_strides[0] + row % steps * job.x_strides[1];
  }
};

/// Why a call's products cannot be Jobs, or "".
inline std::string refuse_unpacked(const Call& call) {
  constexpr Index kLargest = Index{1} << 24;  // so that an int counts the blocks
  Arena sizing;
  for (const Products& products : stages_of(call, sizing)) {
    for (const Product& product : products) {
      if (product.weight.dtype != call.dtype) return "it needs weights in the dtype of x";
      if (product.depth() == 0 || std::max(product.depth(), product.width()) > kLargest ||
          product.rows() * ceil_div(product.width(), 16) > kLargest) {
        return "the matrices are empty, or too large for it";
      }
      if (!has_packed_rows(product.x) ||
          !(has_packed_rows(product.weight) || has_packed_rows(transposed(product.weight)))) {
        return "it needs x's rows, and the weights' rows or columns, in aligned runs of 16 bytes";
      }
    }
  }
  return "";
}

}  // namespace wkvlab::WKVLAB_TARGET::linear
