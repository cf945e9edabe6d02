// The decays of 32 channels of a chunk. A reader x at step t sees the writer k of step s with the
// score
//
//   Σ over channels of  x[t] · λ[t] ⋯ λ[s+1] · k[s].
//
// Where the decays are mild, x is multiplied by its decay since the start of the chunk, and k is
// divided by its own. Where that would overflow, the pairs of steps meet in a tree of anchors, as
// in matrix_state/chunked/decays.hpp. Sums of log λ are products with a matrix of ones and zeros.
#pragma once

#include "optimized/matrix_state/factored/by_channel/incoming.hpp"
#include "optimized/matrix_state/factored/factors.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// At level h, each block of 2h steps has an anchor in its middle. The readers of its second half
/// meet the writers of its first there.
struct Level {
  int h;

  WKVLAB_DEVICE bool meets(int t, int s) const { return (t ^ s) >= h && (t ^ s) < 2 * h; }

  /// Whether the decay of step j lies between step t and its anchor.
  WKVLAB_DEVICE bool spans(int t, int j) const {
    return (t ^ j) < h && ((t & h) != 0 ? j <= t : j > t);
  }
};

class BandDecays {
 public:
  WKVLAB_DEVICE BandDecays(const Keys& keys, const Chunk& chunk, int channel, const Band& w) {
    constexpr float kUnit = kLog2e * kMagnified;
    Band log;
    if (keys.heads.decay == Decay::log) {
      log = w * kUnit;
    } else if (keys.heads.decay == Decay::raw) {
      log = each([](float x) { return -kUnit * fast_exp(x); }, w);
    } else {
      constexpr auto kFactor = static_cast<float>(-1 / (kSigmoidRange * kUnit));
      log = each([](float x) { return fast_reciprocal(kFactor * fast_exp(-x) + kFactor); }, w);
    }
    if (!chunk.fills(channel, keys.heads.K)) chunk.clear_idle(log, channel, keys.heads.K);
    log =
        each([](float x) { return x < kLeastLog * kMagnified ? kLeastLog * kMagnified : x; }, log);
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      by_channel_[half] = transposed<Float16>(round_to<Float16>(log.half[half].at));
      from_start_.half[half] = sum_where(half, [](int t, int j) { return j <= t; });
    }
  }

  /// 2⁹⁶ leaves a quarter of float32's range to the keys and the values.
  WKVLAB_DEVICE bool are_mild() const {
    float largest = 0;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      largest =
          fmaxf(largest, fmaxf(fabsf(from_start_.half[0].at[e]), fabsf(from_start_.half[1].at[e])));
    }
    return !in_any_lane(largest > 96);
  }

  /// Of one of the band's two tiles: the decay from the chunk's start through each step, its
  /// reciprocal, the decay after each step to the chunk's end, and that to a level's anchor.
  WKVLAB_DEVICE Tile from_start(int half) const { return exp2_of(from_start_.half[half]); }
  WKVLAB_DEVICE Tile back_to_start(int half) const { return exp2_of(-from_start_.half[half]); }
  WKVLAB_DEVICE Tile to_end(int half) const {
    return exp2_of(sum_where(half, [](int t, int j) { return j > t; }));
  }
  WKVLAB_DEVICE Tile to_anchor(int half, Level level) const {
    return exp2_of(sum_where(half, [&](int t, int j) { return level.spans(t, j); }));
  }

 private:
  /// The logarithms are held in float16, times this, so that the smallest are not denormal.
  static constexpr float kMagnified = 256;

  WKVLAB_DEVICE Tile sum_where(int half, auto holds) const {
    Operand<Float16> steps = ones_where<Float16>(holds);
    WKVLAB_UNROLL
    for (std::uint32_t& pair : steps.piece[0].at) pair &= 0x1c001c00U;  // 1 becomes 1 / kMagnified
    Tile sum{};
    multiply_add(sum, steps, by_channel_[half]);
    return sum;
  }

  Operand<Float16> by_channel_[2];
  Band from_start_;
};

/// The gradient of w, from that of the natural logarithm of λ. The caps keep the slopes finite,
/// where what they multiply is long since zero.
WKVLAB_DEVICE Band through_decay(const Keys& keys, const Chunk& chunk, int channel,
                                 const Band& d_log) {
  if (keys.heads.decay == Decay::log) return d_log;
  const Band w = chunk.load(keys.w_by_channel, channel);
  if (keys.heads.decay == Decay::raw)
    return d_log * each([](float x) { return -fast_exp(fminf(x, 80.0F)); }, w);
  const auto slope = [](float x) {
    const Odds<float> odds(x);
    const float share = fast_reciprocal(odds.first + odds.second);
    return -static_cast<float>(kSigmoidRange) * odds.first * odds.second * share * share;
  };
  return d_log * each(slope, w);
}

/// ‖q‖² and ‖k‖² at each step, added up band by band.
template <class Algebra>
class Squares {
 public:
  WKVLAB_DEVICE void add(const Band (&keys)[2]) {
    if constexpr (Algebra::kHasRankOne) {
      add_products(of_lane_[kQ], keys[kQ], keys[kQ]);
      add_products(of_lane_[kA], keys[kA], keys[kA]);
    }
  }

  WKVLAB_DEVICE void operator()(Reader key, Steps& to) const { to.put(across_row(of_lane_[key])); }

 private:
  PerStep of_lane_[2] = {};
};

/// Keeps the last row of a tile of decays from the start: those of the whole chunk.
WKVLAB_DEVICE void put_whole_decay(Steps& to, Tile from_start) {
  from_start.for_each([&](float x, int t, int column) {
    if (t == kTile - 1) to.at[column] = x;
  });
}

}  // namespace wkvlab::WKVLAB_TARGET::factored
