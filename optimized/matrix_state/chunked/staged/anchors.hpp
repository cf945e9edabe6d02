// The tree of anchors of decays.hpp, with a thread for each channel. Its steps are
//
//   put(channel)        by the keys' team, while the chunk before is still in use
//   hand_over(channel)  by the same, once it is not
//   score(wave)         by the state's team
//   finish(wave)        by the keys' team, after that
#pragma once

#include "optimized/matrix_state/chunked/staged/stage.hpp"
#include "optimized/matrix_state/chunked/sweep/prepare.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::staged {

template <class Algebra, int K>
struct DecayedKeys {
  ChannelRows<K> keys[2 * kPairs<Algebra>];
  alignas(16) float decay[K];
};

/// As in Prepared.
template <class Algebra>
struct ScoreTables {
  SharedTiles<T, kTile> scores[2 * kPairs<Algebra> - 1];
  std::conditional_t<Algebra::kRankOne, Inverse, Words> inverse;

  /// Once: nothing is ever written above the diagonals.
  WKVLAB_DEVICE void clear(int thread, int threads) {
    for (int i = thread; i < (2 * kPairs<Algebra> - 1) * kTile * kTile / 8; i += threads)
      reinterpret_cast<Words*>(scores)[i] = {};
  }

  WKVLAB_DEVICE void put_if(bool wanted, int n, int m, int t, int s, float score) {
    if (n + m < 2) {
      store_if(wanted, &scores[n + m * kPairs<Algebra>](t, s), narrow<T>(score));
    } else if constexpr (Algebra::kRankOne) {
      store_if(wanted, &inverse.L(t, s), score);
    }
  }
};

inline constexpr int kLevels = 4;

/// A level has 8 writers and 8 readers. These are the steps of its i-th.
WKVLAB_DEVICE int writer_step(int i, int h) { return i + (i & -h); }
WKVLAB_DEVICE int reader_step(int i, int h) { return writer_step(i, h) + h; }

/// At level h, each reader has been decayed back to the start of its block of h
/// steps, and each writer on to the end of its block.
template <class Algebra, int K>
struct TreeOfAnchors : ScoreTables<Algebra> {
  static constexpr int N = kPairs<Algebra>;

  DecayedKeys<Algebra, K> decayed;
  SharedMatrix<T, K, kTile * N> levels[kLevels];  ///< 8 steps of each reader, then of each writer.
  ChannelRows<K> own_step[N];  ///< Each channel's share in the scores (t, t) of r.

  /// Returns the whole chunk's decay.
  WKVLAB_DEVICE float put(Channel<Algebra>& x, int row, float scale, float bonus, bool is_read) {
    Series& r = x.keys[Key::r];
    if (scale != 1) update(r, [&](float value, int) { return value * scale; });
    WKVLAB_UNROLL
    for (int m = 0; m < N; ++m) {
      Series terms{};
      update(terms, [&](float, int t) {
        return r[t] * x.keys[writer(m)][t] * (Algebra::kBonus ? bonus : 1);
      });
      own_step[m].put(row, terms);
    }
    if (reads_after<Algebra>(Key::r))
      update(r, [&](float value, int t) { return value * x.decay[t]; });
    WKVLAB_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      if (is_read) put_level(x, levels[level], row, 1 << level);
      climb(x, 1 << level);
    }
    return x.decay[0];
  }

  WKVLAB_DEVICE void hand_over(const Channel<Algebra>& x, int row) {
    for_each_key<Algebra>([&](Key key) { decayed.keys[key].put(row, x.keys[key]); });
    decayed.decay[row] = x.decay[0];
  }

  /// The levels are dealt to the waves. Each gets a branch of its own, in which its levels are
  /// constants and the places of their scores cost nothing to find.
  WKVLAB_DEVICE void score(int wave) {
    constexpr int kEach = kLevels / (K / kBand);
    Tile products[kEach];
    WKVLAB_UNROLL
    for (int i = 0; i < kEach; ++i) products[i] = level_product(levels[wave * kEach + i]);
    WKVLAB_UNROLL
    for (int level = 0; level < kLevels; ++level) {
      if (wave == level / kEach) put_scores(products[level % kEach], 1 << level);
    }
  }

  WKVLAB_DEVICE void finish(int wave) {
    if constexpr (Algebra::kRankOne) {
      if (wave == 0) this->inverse.invert();
    }
    if (wave != 1) return;
    const auto ones = ones_where([](int, int) { return true; });
    WKVLAB_UNROLL
    for (int m = 0; m < N; ++m) {
      Tile sum{};
      WKVLAB_UNROLL
      for (int c = 0; c < K / kTile; ++c)
        multiply_add(sum, own_step[m].template tile<Side::left>(c), ones);
      sum.for_each(
          [&](float score, int t, int column) { this->put_if(column == 0, 0, m, t, t, score); });
    }
  }

 private:
  /// Goes from level h to level 2h. x.decay has each block's product at its first step.
  static WKVLAB_DEVICE void climb(Channel<Algebra>& x, int h) {
    WKVLAB_UNROLL
    for (int i = 0; i < kTile / 2; ++i) {
      const int block = 2 * (i & -h);
      WKVLAB_UNROLL
      for (int n = 0; n < N; ++n) {
        x.keys[reader(n)][reader_step(i, h)] *= x.decay[block];
        x.keys[writer(n)][writer_step(i, h)] *= x.decay[block + h];
      }
      if (i % h == h - 1) x.decay[block] *= x.decay[block + h];
    }
  }

  static WKVLAB_DEVICE void put_level(const Channel<Algebra>& x, auto& level, int row, int h) {
    for_each_key<Algebra>([&](Key key) {
      float strip[8];
      WKVLAB_UNROLL
      for (int i = 0; i < 8; ++i)
        strip[i] = x.keys[key][is_reader(key) ? reader_step(i, h) : writer_step(i, h)];
      level.put_strip(row, 8 * (pair_of(key) + (is_reader(key) ? 0 : N)), strip);
    });
  }

  /// One product scores all of a level: its 8 steps of each reader against those of each writer.
  static WKVLAB_DEVICE Tile level_product(auto& level) {
    Tile sum{};
    WKVLAB_UNROLL
    for (int c = 0; c < K / kTile; ++c) {
      const auto readers = level.template transposed_tile<Side::left>(c, 0);
      if constexpr (N == 1) {  // the reader and the writer share one tile
        multiply_add(sum, readers, readers);
      } else {
        multiply_add(sum, readers, level.template transposed_tile<Side::right>(c, 1));
      }
    }
    return sum;
  }

  /// Picks level h's scores out of its product, whose other elements pair different blocks.
  WKVLAB_DEVICE void put_scores(const Tile& product, int h) {
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      const int n = e / 2 % 2;  // the halves of the tile in which NVIDIA's element e lies
      const int m = e / 4 + N - 2;
      const int i = arch::row(e) & 7;
      const int j = arch::column(e) & 7;
      if (n < N && m >= 0)
        this->put_if((i ^ j) < h, n, m, reader_step(i, h), writer_step(j, h), product.at[e]);
    }
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::staged
