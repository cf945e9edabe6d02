// The decays of 16 channels over one chunk, at any strength, for an op whose r reads before its own
// step's decay. Each tile has a row for each channel and a column for each step.
//
// This is the tree of anchors of decays.hpp, climbed in a wave's registers. At level h the steps
// fall into blocks of h, and each reader has been decayed back to the start of its block and each
// writer on to the end of its own. The readers of an odd block meet the writers of the even block
// before it. So a step is either a reader or a writer at that level, and one tile holds both. To
// go up, those same keys take on the decay of the block that they met.
//
// The way down is the gradient of that, product by product. Neither way has a quotient or a
// running sum that cancels, so λ = 0 is no special case.
#pragma once

#include "optimized/gpu/rounded_tiles.hpp"
#include "optimized/matrix_state/chunked/decays.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// For the raw or log form.
struct DecayFactors {
  Tile log_lambda, lambda;
  Tile slope;  ///< Of log λ with w.

  WKVLAB_DEVICE DecayFactors(Decay form, const Tile& w) {
    const bool is_raw = form == Decay::raw;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      log_lambda.at[e] = is_raw ? -fast_exp(w.at[e]) : w.at[e];
      lambda.at[e] = fast_exp(log_lambda.at[e]);
      // By w = 80, λ is long since zero; the cap only keeps exp(w) finite.
      slope.at[e] = is_raw ? fmaxf(log_lambda.at[e], -5e34F) : 1;
    }
  }
};

/// Each step's sum over the channels, all along its row.
WKVLAB_DEVICE Tile summed_by_step(const Tile& x) {
  Tile sums{};
  multiply_add(sums, transposed<Bfloat16>(round_to<Bfloat16>(x.at)),
               ones_where([](int, int) { return true; }));
  return sums;
}

class Tree {
 public:
  static constexpr int kLevels = 4;

  /// Climbs. r is then decayed from the start of the chunk, and k to its end.
  WKVLAB_DEVICE Tree(const Tile& lambda, Tile& r, Tile& k) {
    Tile block = lambda;  // the decay of each element's block
    WKVLAB_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      met_[level] = across(block, level);
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; ++e) {
        const bool reads = is_reader_at(e, level);
        keys_[level].at[e] = reads ? +r.at[e] : +k.at[e];
        if (reads) r.at[e] *= met_[level].at[e];
        if (!reads) k.at[e] *= met_[level].at[e];
        block.at[e] = e % 2 == 0 ? block.at[e] * met_[level].at[e] : block.at[e - 1];
      }
    }
    whole = {{block.at[0], block.at[2]}};
  }

  /// These channels' share in the scores, with a row for each reader or for each writer.
  /// `own_step` has their terms of the scores (t, t).
  template <bool kByWriter>
  WKVLAB_DEVICE Tile scores(const Tile& own_step) const {
    Tile scores = summed_by_step(own_step);
    WKVLAB_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      const auto keys = transposed<Bfloat16>(round_to<Bfloat16>(keys_[level].at));
      Tile product{};
      multiply_add(product, keys, keys);
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; ++e) {
        if (meets_at(e, level)) scores.at[e] = product.at[e];
      }
    }
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      const bool is_hidden = is_in_corner(e) ? (e < 4) == kByWriter
                             : kByWriter     ? arch::row(e % 2) > arch::column(e % 2)
                                             : arch::row(e % 2) < arch::column(e % 2);
      if (is_hidden) scores.at[e] = 0;
    }
    return scores;
  }

  /// Turns the gradients of the decayed r and k into those of the keys that were given, and
  /// returns that of log λ. The gradient of the whole decay is the sum of `d_whole` over a row's
  /// lanes. `d_visible` is that of the scores below the diagonal, with a row for each reader.
  WKVLAB_DEVICE Tile differentiate(Tile& dr, Tile& dk, const PerStep& d_whole,
                                   const Tile& d_visible) const {
    const Operand<float> d_scores = mirrored(d_visible);
    Tile d_block;  // the gradient of the decay of each element's block
    WKVLAB_UNROLL
    for (int level = kLevels - 1; level >= 0; --level) {
      Tile above;
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; ++e)
        above.at[e] = is_reader_at(e, level) ? +dr.at[e] : +dk.at[e];
      Tile d_met = above * keys_[level];
      if (level == kLevels - 1) {
        const Tile own = across(met_[level], level);
        WKVLAB_UNROLL
        for (int e = 0; e < arch::kElements; e += 2)
          d_met.at[e] += d_whole.at[band::own_row(e)] * own.at[e];
      }
      d_met = across(sums_over_blocks(d_met, level), level);
      d_block = level == kLevels - 1 ? d_met : d_block * met_[level] + d_met;

      // Two pieces keep these sums as exact as float32 would.
      Tile below = above * met_[level];
      multiply_add(below, to_operand<float>(keys_[level]), only_at(d_scores, level));
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; ++e) {
        const bool reads = is_reader_at(e, level);
        dr.at[e] = reads ? +below.at[e] : +dr.at[e];
        dk.at[e] = reads ? +dk.at[e] : +below.at[e];
      }
    }
    return d_block * across(met_[0], 0);
  }

  PerStep whole;  ///< Here a row is a channel.

 private:
  // Of a step's four bits, the first and last tell a lane's elements apart, and the other two its
  // row's lanes.

  static WKVLAB_DEVICE bool is_reader_at(int e, int level) {
    return level == 0 ? e % 2 == 1 : level == 3 ? e >= 4 : (lane_index() & level) != 0;
  }

  /// What the other block of each two has. Above level 0, x is the same all through a block.
  static WKVLAB_DEVICE Tile across(const Tile& x, int level) {
    Tile other;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      other.at[e] = level == 0   ? x.at[e ^ 1]
                    : e % 2 == 1 ? other.at[e - e % 2]
                    : level == 3 ? x.at[e ^ 4]
                                 : shuffle_xor(x.at[e], level);
    }
    return other;
  }

  static WKVLAB_DEVICE Tile sums_over_blocks(Tile x, int level) {
    if (level == 0) return x;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; e += 2)
      x.at[e] = x.at[e + 1] = sum_over_lanes(x.at[e] + x.at[e + 1], 1 << (level - 1));
    return x;
  }

  // In a tile of steps by steps, the corners off the diagonal are the top level's.

  static WKVLAB_DEVICE constexpr bool is_in_corner(int e) { return e >= 2 && e < 6; }

  static WKVLAB_DEVICE bool meets_at(int e, int level) {
    if (is_in_corner(e) || level == 3) return is_in_corner(e) && level == 3;
    return (arch::row(e % 2) ^ arch::column(e % 2)) >> level == 1;
  }

  static WKVLAB_DEVICE Operand<float> only_at(Operand<float> x, int level) {
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; e += 2) {
      const std::uint32_t mask =
          (meets_at(e, level) ? 0xffffU : 0) | (meets_at(e + 1, level) ? 0xffff0000U : 0);
      WKVLAB_UNROLL
      for (auto& piece : x.piece) piece.at[e / 2] &= mask;
    }
    return x;
  }

  /// What lies below the diagonal, on both sides of it.
  static WKVLAB_DEVICE Operand<float> mirrored(const Tile& x) {
    auto below = round_to<float>(x.at);
    const auto above = transposed_tile<float>(below);
    WKVLAB_UNROLL
    for (int i = 0; i < 8; ++i) below.piece[i / 4].at[i % 4] |= above.piece[i / 4].at[i % 4];
    return to_operand<float>(below);
  }

  Tile keys_[kLevels];  ///< Each step's reader or writer.
  Tile met_[kLevels];   ///< The decay of the block that it meets.
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
