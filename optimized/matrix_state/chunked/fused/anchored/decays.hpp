// The decays of 16 channels over one chunk, in a tile with a row for each channel.
//
// Everything is referred to the chunk's end. With E[t] the product of the decays after step t, a
// writer is k[t] E[t], a reader is r[t] / E[t], and the state is decayed by the whole chunk before
// it is read. Each key then has one form, which serves for its scores and for the state alike. The
// quotients are safe because no λ here is below 1/2: see steep_heads.hpp.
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

struct Decays {
  Tile to_end;         ///< E[t]
  Tile after, before;  ///< scale / E[t] for r, and 1 / E[t − 1] for a
  Tile slope;          ///< Of log λ with w.
  PerStep whole;       ///< Here a row is a channel.

  /// For the sigmoid, raw or log form. It has no branch, so its steps can overlap with others.
  WKVLAB_DEVICE Decays(const Heads& heads, const Tile& w, const PerStep& w_offset) {
    // log₂ λ is 1 / (c e^−w + c) in the sigmoid form, and 1 / (c e^−w) in the raw form.
    const bool is_sigmoid = heads.decay == Decay::sigmoid;
    const float c = is_sigmoid ? static_cast<float>(-1 / (kSigmoidRange * kLog2e)) : -1 / kLog2e;
    Tile lambda;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      const float exponent = w.at[e] * kLog2e + w_offset.at[band::own_row(e)] * kLog2e;
      const float odds = fast_exp2(-exponent);
      const float log2_lambda = fast_reciprocal(c * odds + (is_sigmoid ? c : 0));
      // 1 − σ is odds · σ, except that this is inf · 0 where σ is 0. fminf then picks the 1.
      const float of_log = fminf(odds * c * log2_lambda, 1.0F) * log2_lambda * (1 / kLog2e);
      lambda.at[e] = fast_exp2(heads.decay == Decay::log ? +exponent : +log2_lambda);
      slope.at[e] = heads.decay == Decay::log ? 1 : of_log;
    }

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
        after.at[e] = before.at[e + 1] * heads.scale;
        after.at[e + 1] = after.at[e] * lambda.at[e + 1];
      }
    }
  }

  /// A key times its factor, or the gradient of that product turned into the key's own.
  WKVLAB_DEVICE Tile apply(Key key, const Tile& x) const {
    if (key == Key::r) return x * after;
    if (key == Key::a) return x * before;
    return x * to_end;
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
