// The LSTM's large products, at the call's precision.
#pragma once

#include "optimized/gpu/each.hpp"
#include "optimized/gpu/gemm.hpp"
#include "optimized/lstm/layer.hpp"

namespace wkvlab::WKVLAB_TARGET::recurrent {

/// With x = x₁ + x₂ and y = y₁ + y₂, xy is nearly x₁y₁ + x₂y₁ + x₁y₂. That is one product of three
/// times the depth, between (x₁, x₂, x₁) and (y₁, y₁, y₂).
inline constexpr int kTerms = 3;

struct CutIntoPieces {
  const float* from;
  Bfloat16* to;
  Divider length;
  Index from_stride, to_stride, term_stride;
  int low_term;

  WKVLAB_DEVICE void operator()(Index element) const {
    const auto [line, i] = length(element);
    const float x = from[line * from_stride + i];
    const auto high = narrow<Bfloat16>(x);
    const auto low = narrow<Bfloat16>(low_piece(x));
    WKVLAB_UNROLL
    for (int term = 0; term < kTerms; ++term)
      to[line * to_stride + term * term_stride + i] = term == low_term ? low : high;
  }
};

inline gemm::Factor in_pieces(Context& context, const gemm::Factor& factor, Index rows, Index depth,
                              int low_term) {
  const bool along_depth = factor.along == gemm::Along::depth;
  auto* pieces = context.workspace.take<Bfloat16>(kTerms * rows * depth);
  const Index stride = along_depth ? kTerms * depth : rows;
  launch_each(context, rows * depth,
              CutIntoPieces{static_cast<const float*>(factor.data), pieces,
                            Divider(along_depth ? depth : rows), factor.stride, stride,
                            along_depth ? depth : rows * depth, low_term});
  return {pieces, factor.along, stride};
}

/// The dense parts [count, rows, columns] of a product, in the type of the sums.
inline View parts_of_product(const Call& call, Index rows, Index columns, Index depth) {
  const DType sums = sum_dtype(call.dtype);
  const DType multiplied = precision_of(call) == Precision::sums ? sums : DType::bfloat16;
  return dense_view(nullptr, sums,
                    {gemm::parts_for(card(call), multiplied, rows, columns, depth), rows, columns});
}

/// X·Yᵀ, into dense `parts`. The factors are of the dtype Layer::operands.
inline void multiply(const Call& call, Context& context, gemm::Factor x, gemm::Factor y,
                     Index depth, const View& parts) {
  const Precision precision = precision_of(call);
  const Index rows = parts.shape[1];
  const Index columns = parts.shape[2];
  if (precision == Precision::pieces) {
    x = in_pieces(context, x, rows, depth, 1);
    y = in_pieces(context, y, columns, depth, 2);
    depth *= kTerms;
  }
  gemm::multiply(
      context, card(call),
      {precision == Precision::sums ? parts.dtype : DType::bfloat16, rows, columns, depth, x, y,
       gemm::dense_target(parts.data, parts.dtype, rows, columns), parts.shape[0]});
}

}  // namespace wkvlab::WKVLAB_TARGET::recurrent
