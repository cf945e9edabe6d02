// A prepared chunk in shared memory, on its way from the waves that prepare it to those that carry
// the state.
//
// A preparing lane holds two neighbouring steps, which halves the exchanges that a running product
// takes. So in its tiles, rows g and g + 8 are steps 2g and 2g + 1. Storing a tile here puts the
// steps back in order.
#pragma once

#include <algorithm>

#include "optimized/gpu/phase_barrier.hpp"
#include "optimized/matrix_state/chunked/sweep/walk.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

using T = Bfloat16;

/// The step in a row of a preparing wave's tile.
WKVLAB_DEVICE int step_of(int row) { return row % 8 * 2 + row / 8; }

/// A decayed key, with a row for each step. Its tiles read as SharedTiles' do.
template <int K>
class StepRows {
 public:
  WKVLAB_DEVICE void put(int j, const RoundedTile<T>& x) {
    const auto& words = x.piece[0].at;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    const Bfloat16* mine = at(j, step_of(lane_index() % kTile), lane_index() / kTile * 8);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     static_cast<unsigned>(__cvta_generic_to_shared(mine))),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
#else
    WKVLAB_UNROLL
    for (int i = 0; i < 4; ++i) {
      Bfloat16* pair = at(j, step_of(arch::row(2 * i)), arch::column(2 * i));
      store_pack(reinterpret_cast<std::uint32_t*>(pair), Pack<std::uint32_t, 1>{{words[i]}});
    }
#endif
  }

  template <Side kSide, bool kTransposed = false>
  WKVLAB_DEVICE Operand<T> tile(int j) {
    return load_tile<T, T, kTransposed, kSide>([&](int t, int column) { return at(j, t, column); });
  }

  template <Side kSide>
  WKVLAB_DEVICE Operand<T> transposed_tile(int j) {
    return tile<kSide, true>(j);
  }

 private:
  /// The later steps trade places in pairs, so that neither the even steps nor the first eight
  /// share a bank.
  WKVLAB_DEVICE Bfloat16* at(int j, unsigned t, unsigned column) {
    return &strips_[j][column / 8][t ^ t / 8][column % 8];
  }

  alignas(16) Bfloat16 strips_[K / kTile][2][kTile][8];
};

/// The scores (t, s) of each reader against each writer, with both axes in a preparing wave's
/// order.
struct PairScores {
  Tile of[2][2];
};

/// A block's sizes. Heads are padded with zeros to K, and cut into slices of kColumns. Without
/// kOutputs the block only runs forward, and leaves out all that is for r.
template <int kKeys, int kValues, int kPreparing, int kRing, bool kOutputs = true>
struct BlockShape {
  static constexpr int K = kKeys, kColumns = kValues, kTeams = kPreparing, kSlots = kRing;
  static constexpr bool kHasOutputs = kOutputs;
  static constexpr int kFirstReader = kOutputs ? 0 : 1;
  static constexpr int kBands = 2;                    ///< Of channels, for each preparing wave.
  static constexpr int kTeam = K / (kBands * kBand);  ///< The waves that prepare one chunk.
  static constexpr int kCarriers = kColumns / kTile;
  static constexpr int kThreads = (kCarriers + kTeams * kTeam) * kWaveSize;
  static_assert(kTeams <= kSlots, "a team could mistake one phase of a slot for another");
};

template <class Algebra, class Shape>
struct Slot {
  static constexpr int kHelpers = Shape::kTeam - 1;

  /// A wave's scores over its own channels, as its lanes hold them.
  using Share = Pack<float, 4>[sizeof(PairScores) / sizeof(Pack<float, 4>)][kWaveSize];

  struct Finished {
    SharedTiles<T, kTile> scores[3];
    Inverse inverse;
  };

  StepRows<Shape::K> keys[4];
  alignas(128) SharedTiles<T, kBand> values[Shape::kColumns / kBand];
  alignas(16) float decay[Shape::K];
  unsigned exists, active;  ///< As in Chunk.
  union {
    Finished finished;
    std::conditional_t<(kHelpers > 0), Share, char> shares[std::max(kHelpers, 1)];
  };

  /// What ChunkScores takes for a Prepared.
  struct Tables {
    StepRows<Shape::K>* keys;
    const float* decay;
    SharedTiles<T, kTile>* scores;
    Inverse& inverse;
  };
  WKVLAB_DEVICE Tables tables() { return {keys, decay, finished.scores, finished.inverse}; }

  WKVLAB_DEVICE void put_share(int wave, const PairScores& scores) {
    const auto packs = bits_as<std::array<Pack<float, 4>, 8>>(scores);
    WKVLAB_UNROLL
    for (int i = 0; i < 8; ++i) shares[wave][i][lane_index()] = packs[i];
  }

  WKVLAB_DEVICE void add_shares(PairScores& scores) {
    WKVLAB_UNROLL
    for (const Share& share : shares) {
      WKVLAB_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Pack<float, 4> pack = share[i][lane_index()];
        WKVLAB_UNROLL
        for (int e = 0; e < 4; ++e) scores.of[i / 4][i / 2 % 2].at[i % 2 * 4 + e] += pack.at[e];
      }
    }
    sync_wave();  // the finished scores take their place
  }

  /// Those of a against b are left for `finished.inverse.invert()`.
  WKVLAB_DEVICE void put_scores(const PairScores& scores) {
    const int first = lane_index() % 4 * 4;  // of the four writers' steps that a lane has
    WKVLAB_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const int t = lane_index() / 4 * 2 + odd;
      for_each_score<Algebra>([&](int n, int m) {
        if (n < Shape::kFirstReader) return;
        Pack<float, 4> run;
        WKVLAB_UNROLL
        for (int i = 0; i < 4; ++i) run.at[i] = scores.of[n][m].at[2 * odd + i / 2 + i % 2 * 4];
        if (n + m == 2) return store_pack(&finished.inverse.L(t, first), run);
        const int end = sees_own_step<Algebra>(reader(n)) ? t + 1 : t;
        WKVLAB_UNROLL
        for (int i = 0; i < 4; ++i) run.at[i] = first + i < end ? run.at[i] : 0;
        store_pack(reinterpret_cast<std::uint32_t*>(&finished.scores[n + 2 * m](t, first)),
                   round_to<T>(run.at).piece[0]);
      });
    }
    sync_wave();
  }
};

/// A block's shared memory. Chunks go round the slots, and each lap is a phase of their barriers.
template <class Algebra, class Shape>
struct Ring {
  Slot<Algebra, Shape> slots[Shape::kSlots];
  PhaseBarrier scored[Shape::kSlots];  ///< The helpers of a team have left their shares.
  PhaseBarrier filled[Shape::kSlots];
  PhaseBarrier carried[Shape::kSlots];
  SharedTiles<T, kTile> outputs[Shape::kHasOutputs ? Shape::kCarriers : 1];
  alignas(16) float w_offsets[Shape::K];
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
