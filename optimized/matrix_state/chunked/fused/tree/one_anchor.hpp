// What the tree does, in half the instructions, for channels whose decays are mild in this chunk.
// The keys are scored as in anchored/decays.hpp, and the gradient of log λ is the running sum of
// anchored/gradients.hpp.
#pragma once

#include "optimized/matrix_state/chunked/fused/running.hpp"
#include "optimized/matrix_state/chunked/fused/tree/tree.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// Its members are those of Tree.
class OneAnchor : public DecaysToEnd {
 public:
  /// Each lane looks at its four steps of a channel. No quotient then exceeds e³², and the running
  /// sum's rounding stays far below the smallest λ. A NaN fails the test.
  static WKVLAB_DEVICE bool suits(const Tile& log_lambda) {
    constexpr float kMost = 8;
    PerStep sums{};
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) sums.at[band::own_row(e)] += fabsf(log_lambda.at[e]);
    return !in_any_lane(!(sums.at[0] <= kMost && sums.at[1] <= kMost));
  }

  WKVLAB_DEVICE OneAnchor(const Tile& lambda, Tile& r, Tile& k) {
    multiply_up(lambda);
    r = r * before;
    k = k * to_end;
    r_ = round_to<Bfloat16>(r.at);
    k_ = round_to<Bfloat16>(k.at);
    r = r * whole;
  }

  template <bool kByWriter>
  WKVLAB_DEVICE Tile scores(const Tile& own_step) const {
    const auto readers = transposed<Bfloat16>(r_);
    const auto writers = transposed<Bfloat16>(k_);
    Tile pairs{};
    if constexpr (kByWriter) {
      multiply_add(pairs, writers, readers);
    } else {
      multiply_add(pairs, readers, writers);
    }
    return only_where(pairs,
                      [](int row, int column) { return kByWriter ? row < column : row > column; }) +
           only_where(summed_by_step(own_step), [](int row, int column) { return row == column; });
  }

  WKVLAB_DEVICE Tile differentiate(Tile& dr, Tile& dk, const PerStep& d_whole,
                                   const Tile& d_visible) const {
    const Tile r = to_tile<Bfloat16>(r_);
    dr = dr * whole;
    PerStep through_state = d_whole * whole;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e)
      through_state.at[band::own_row(e)] += r.at[e] * dr.at[e];

    const auto d_scores = round_to<Bfloat16>(d_visible.at);
    multiply_add(dr, to_operand<Bfloat16>(k_), to_operand<Bfloat16>(d_scores));
    multiply_add(dk, to_operand<Bfloat16>(r_), transposed<Bfloat16>(d_scores));
    const Tile of_r = r * dr;  // r comes before its own step's decay
    const Tile d_log = sums_before(to_tile<Bfloat16>(k_) * dk - of_r, through_state) - of_r;
    dr = dr * before;
    dk = dk * to_end;
    return d_log;
  }

 private:
  RoundedTile<Bfloat16> r_, k_;  ///< Referred to the chunk's end.
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
