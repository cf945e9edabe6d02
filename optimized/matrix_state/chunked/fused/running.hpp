// Running sums and products over a chunk's steps, in a tile with a row for each of 16 channels.
#pragma once

#include "optimized/matrix_state/chunked/decays.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// For each of a lane's two rows, and each half of the steps: what the lanes to one side hold, and
/// what all four hold, under `combine`.
template <bool kLater, class Combine>
WKVLAB_DEVICE float across_lanes(float mine, float neutral, Combine combine, float& all) {
  const auto is_wanted = [](int bit) { return ((lane_index() & bit) == 0) == kLater; };
  const float neighbour = shuffle_xor(mine, 1);
  const float pair = combine(mine, neighbour);
  const float other_pair = shuffle_xor(pair, 2);
  all = combine(pair, other_pair);
  const float near = is_wanted(1) ? neighbour : neutral;
  return is_wanted(2) ? combine(near, other_pair) : near;
}

/// The first of a lane's two neighbouring elements in one of its rows and one half of the steps.
WKVLAB_DEVICE constexpr int pair_at(int row, int half) { return 2 * row + 4 * half; }

/// Each element's sum over the earlier steps, plus the sum of `start` over its row's four lanes.
WKVLAB_DEVICE Tile sums_before(const Tile& x, const PerStep& start) {
  const auto add = [](float p, float q) { return p + q; };
  Tile sums;
  WKVLAB_UNROLL
  for (int row = 0; row < 2; ++row) {
    float first_half;
    float second_half;
    const int e = pair_at(row, 0);
    const int f = pair_at(row, 1);
    const float base = sum_over_lanes(start.at[row], 4);
    sums.at[e] = base + across_lanes<false>(x.at[e] + x.at[e + 1], 0, add, first_half);
    sums.at[f] =
        across_lanes<false>(x.at[f] + x.at[f + 1], 0, add, second_half) + (base + first_half);
    sums.at[e + 1] = sums.at[e] + x.at[e];
    sums.at[f + 1] = sums.at[f] + x.at[f];
  }
  return sums;
}

/// E[t], the product of the decays after step t.
struct DecaysToEnd {
  Tile to_end;
  Tile before;    ///< 1 / E[t − 1], which is of use only where the decays are mild.
  PerStep whole;  ///< Here a row is a channel.

  WKVLAB_DEVICE void multiply_up(const Tile& lambda) {
    const auto multiply = [](float p, float q) { return p * q; };
    WKVLAB_UNROLL
    for (int row = 0; row < 2; ++row) {
      WKVLAB_UNROLL
      for (int half = 1; half >= 0; --half) {
        const int e = pair_at(row, half);
        const float both = lambda.at[e] * lambda.at[e + 1];
        float all;
        float later = across_lanes<true>(both, 1, multiply, all);
        if (half == 0) later *= whole.at[row];
        whole.at[row] = half == 0 ? all * whole.at[row] : all;
        to_end.at[e + 1] = later;
        to_end.at[e] = later * lambda.at[e + 1];
        before.at[e] = fast_reciprocal(later * both);
        before.at[e + 1] = before.at[e] * lambda.at[e];
      }
    }
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
