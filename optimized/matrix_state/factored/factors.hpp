// The numbers of which there is one for each step of a chunk.
#pragma once

#include "optimized/gpu/fast_math.hpp"
#include "optimized/matrix_state/factored/memory.hpp"
#include "reference/delta_rule/delta_rule.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// Lane t, and every 16th after it, looks after step t.
WKVLAB_DEVICE int own_step() { return pinned_lane() % kTile; }

/// One number for each step, or for each column of a tile, in shared memory.
struct Steps {
  alignas(16) float at[kTile];

  WKVLAB_DEVICE void put(float own) {
    if (lane_index() < kTile) at[own_step()] = own;
  }

  WKVLAB_DEVICE void put(const PerStep& x) {
    if (band::first_channel(0) != 0) return;
    WKVLAB_UNROLL
    for (int i = 0; i < band::kRows; ++i) at[band::row(i)] = x.at[i];
  }

  WKVLAB_DEVICE void put_diagonal(Tile x) {
    x.for_each(
        [&](float element, int row, int column) { store_if(row == column, &at[row], element); });
  }

  /// For a tile whose rows are steps.
  WKVLAB_DEVICE PerStep by_row() const {
    PerStep x;
    WKVLAB_UNROLL
    for (int i = 0; i < band::kRows; ++i) x.at[i] = at[band::row(i)];
    return x;
  }

  /// For a tile whose columns are steps.
  WKVLAB_DEVICE Tile by_column() const {
    constexpr int kRun = arch::kRun < 4 ? arch::kRun : 4;
    Tile x;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; e += kRun) {
      const auto run = load_pack<kRun>(&at[arch::column(e)]);
      WKVLAB_UNROLL
      for (int i = 0; i < kRun; ++i) x.at[e + i] = run.at[i];
    }
    return x;
  }
};

/// A lane's w and β, on their way from memory.
struct StepLoads {
  float w = 0, beta = 0;

  static WKVLAB_DEVICE StepLoads start(const Keys& keys, const Chunk& chunk) {
    const Head from_here = {{.batch = chunk.batch, .begin = chunk.step}, chunk.head, 0};
    const int t = own_step();
    if (!chunk.is_active(t)) return {};
    return {keys.w_by_head ? keys.w_by_head.start_load(from_here, t) : 0,
            keys.beta ? keys.beta.start_load(from_here, t) : 0};
  }
};

/// Below this log₂ λ, λ is zero in float32. Stopping there keeps sums of logarithms finite.
inline constexpr float kLeastLog = -130;
inline constexpr float kLog2e = 1.4426950408889634F;

WKVLAB_DEVICE Tile exp2_of(const Tile& x) {
  return each([](float p) { return fast_exp2(p); }, x);
}

WKVLAB_DEVICE PerStep exp2_of(const PerStep& x) {
  return each([](float p) { return fast_exp2(p); }, x);
}

/// A sum along rows in two stages: each lane adds up its own x ⊙ y, and at last they add up theirs.
WKVLAB_DEVICE void add_products(PerStep& of_lane, const Band& x, const Band& y) {
  WKVLAB_UNROLL
  for (int i = 0; i < 2 * arch::kElements; ++i) {
    const int half = i / arch::kElements;
    const int e = i % arch::kElements;
    of_lane.at[band::own_row(e)] += x.half[half].at[e] * y.half[half].at[e];
  }
}

WKVLAB_DEVICE PerStep across_row(PerStep sums) {
  WKVLAB_UNROLL
  for (int lanes = 1; lanes < band::kRowLanes; lanes *= 2) {
    WKVLAB_UNROLL
    for (float& sum : sums.at) sum += shuffle_xor(sum, lanes * band::kFirstRowLane);
  }
  return sums;
}

/// What turns the q and k of memory into a step's readers and its writer.
struct Factors {
  Steps of_reader[2];      ///< scale / ‖q‖ and −1 / ‖k‖
  Steps of_writer;         ///< β / ‖k‖
  Steps inverse_norms[2];  ///< Of q and of k; 1 unless the call normalizes.

  /// By one wave. Where the call normalizes, put_squares(reader, steps) gives ‖q‖² and ‖k‖².
  template <class Algebra>
  WKVLAB_DEVICE Norms find_norms(const Keys& keys, auto put_squares) {
    Norms inverse = {1, 1};
    if (!Algebra::kHasRankOne || !keys.normalize) return inverse;
    put_squares(kQ, of_reader[kQ]);
    put_squares(kA, of_reader[kA]);
    sync_wave();
    constexpr auto kEpsilon = static_cast<float>(delta_rule::kNormEpsilon);
    for (int n = 0; n < 2; ++n)
      inverse.at[n] = fast_exp2(-0.5F * fast_log2(of_reader[n].at[own_step()] + kEpsilon));
    sync_wave();
    return inverse;
  }

  template <class Algebra>
  WKVLAB_DEVICE void find(const Keys& keys, StepLoads loads, Norms inverse) {
    float beta = 1;
    if constexpr (Algebra::kHasRankOne) {
      beta = keys.beta.finish_load(loads.beta);
      for (int n = 0; n < 2; ++n) inverse_norms[n].put(inverse.at[n]);
      of_reader[kA].put(-inverse.at[kA]);
    }
    of_reader[kQ].put(static_cast<float>(keys.heads.scale) * inverse.at[kQ]);
    of_writer.put(beta * inverse.at[kA]);
    sync_wave();
  }
};

/// q reads after its own step's write, and a before it.
WKVLAB_DEVICE bool sees(int reader, int t, int s) { return reader == kQ ? s <= t : s < t; }

}  // namespace wkvlab::WKVLAB_TARGET::factored
