// The part of a head's state that one wave keeps in its registers, and the terms in which an op's
// algebra moves it across a chunk. Every matrix here is held transposed: a tile's rows are values.
#pragma once

#include "optimized/matrix_state/chunked/memory/trail.hpp"
#include "optimized/matrix_state/chunked/sweep/prepare.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// A chunk's 16 steps of the wave's kSlabs · 16 columns: as sums, and rounded to be multiplied.
template <int kSlabs>
struct Sums {
  Tile at[kSlabs];
};

template <class T, int kSlabs>
struct Values {
  Operand<T> at[kSlabs];
};

/// Stores sums from `first_column` on, with no rounding on the way: in packed float32 rows, or
/// slowly in any array.
template <class T, int kSlabs>
WKVLAB_DEVICE void store_unrounded(const Chunk<T>& chunk, Sums<kSlabs> sums, const Array& to,
                                   int first_column, bool is_float32 = true) {
  WKVLAB_UNROLL
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int first = first_column + slab * kTile;
    if (is_float32) {
      sums.at[slab].for_each([&](float x, int row, int t) {
        if (chunk.has(t) && first + row < to.channels)
          reinterpret_cast<float*>(chunk.pack(to, t, first / 4U))[row] = chunk.is_active(t) ? x : 0;
      });
      continue;
    }
    WKVLAB_NO_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      const float x = shift_in(sums.at[slab].at, 0.0F);
      const int column = first + arch::row(e);
      const int t = arch::column(e);
      if (column < to.channels) chunk.store_one(to, chunk.row(to, t) + column * to.bytes[3], t, x);
    }
  }
}

/// A triangular matrix of steps by steps. One that is guarded keeps an inf or NaN among the values
/// from reaching earlier steps, as it would through the zeros above the diagonal.
template <class T, bool kGuarded>
struct Triangle {
  Operand<T> matrix;

  template <int kSlabs>
  struct Product {
    Triangle triangle;
    const Values<T, kSlabs>& values;

    friend WKVLAB_DEVICE Sums<kSlabs> operator+(Sums<kSlabs> sums, const Product& product) {
      WKVLAB_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab)
        product.triangle.add_to(sums.at[slab], product.values.at[slab]);
      return sums;
    }
  };

  template <int kSlabs>
  WKVLAB_DEVICE Product<kSlabs> operator*(const Values<T, kSlabs>& values) const {
    return {*this, values};
  }

  WKVLAB_DEVICE void add_to(Tile& sum, Operand<T> values) const {
    if constexpr (kGuarded) {
      // In each half of a word, the top bit of this is set if the exponent is all ones.
      const auto carries = [&](int i) { return (values.piece[0].at[i] & 0x7f807f80U) + 0x800080U; };
      std::uint32_t any = 0;
      WKVLAB_UNROLL
      for (int i = 0; i < arch::kOperandElements / 2; ++i) any |= carries(i);
      if (in_any_lane((any & 0x80008000U) != 0)) {
        Steps bad;
        Steps good;
        WKVLAB_UNROLL
        for (int i = 0; i < arch::kOperandElements / 2; ++i) {
          bad.piece[0].at[i] = (carries(i) >> 15 & 0x10001U) * 0x3f80U;
          good.piece[0].at[i] = bad.piece[0].at[i] ^ 0x3f803f80U;
        }
        values = only_where<T>(values, good);
        Tile count{};
        multiply_add(count, bad, ones_where([](int t, int s) { return s <= t; }));
        sum = each([](float x, float n) { return n > 0 ? kNaN<float> : x; }, sum, count);
      }
    }
    multiply_add(sum, values, matrix);
  }
};

/// The scores of a prepared chunk. `keep(slab, tile)` is given the z or dz that is solved for.
template <class Algebra, class T, class Tables, class Keep>
struct ChunkScores {
  static constexpr bool kGuarded = kPieces<T> == 2;
  Tables& prepared;
  Keep keep;

  WKVLAB_DEVICE Triangle<T, kGuarded> scores(Key reader, Key writer) const {
    return {of(reader, writer).template tile<Side::right>(0)};
  }

  WKVLAB_DEVICE Triangle<T, false> transposed_scores(Key reader, Key writer) const {
    return {of(reader, writer).template transposed_tile<Side::right>(0)};
  }

  /// The Z for which Z = known + scores(a, b) · Z.
  template <int kSlabs>
  WKVLAB_DEVICE Values<T, kSlabs> substitute(const Sums<kSlabs>& known) const {
    auto& inverse = prepared.inverse.transposed;
    return solve(Triangle<float, kGuarded>{inverse.template transposed_tile<Side::right>(0)},
                 known);
  }

  /// The same with transposed_scores(a, b).
  template <int kSlabs>
  WKVLAB_DEVICE Values<T, kSlabs> substitute_back(const Sums<kSlabs>& known) const {
    auto& inverse = prepared.inverse.transposed;
    return solve(Triangle<float, false>{inverse.template tile<Side::right>(0)}, known);
  }

  WKVLAB_DEVICE auto& of(Key reader, Key writer) const {
    return prepared.scores[pair_of(reader) + pair_of(writer) * kPairs<Algebra>];
  }

  template <int kSlabs>
  WKVLAB_DEVICE Values<T, kSlabs> solve(const auto& inverse, const Sums<kSlabs>& known) const {
    Values<T, kSlabs> solution;
    WKVLAB_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      Tile sum{};
      inverse.add_to(sum, to_operand<float>(known.at[slab]));
      const auto rounded = round_to<T>(sum.at);
      keep(slab, rounded);
      solution.at[slab] = to_operand<T>(rounded);
    }
    return solution;
  }
};

/// All K rows of kSlabs · 16 columns of S or dS, in float32. The rows are in a band's order.
template <class T, int K, int kSlabs>
class WaveState {
  static constexpr int kKeyTiles = K / kTile;

 public:
  /// The product of each key with the state. A reader is decayed from the start of the chunk, and
  /// a writer to its end.
  template <class... Several>
  WKVLAB_DEVICE auto read(const auto& chunk, Several... keys) const {
    constexpr int kCount = sizeof...(keys);
    const Key list[] = {keys...};
    std::array<Sums<kSlabs>, kCount> seen{};
    WKVLAB_UNROLL
    for (int c = 0; c < kKeyTiles; ++c) {
      Operand<T> rounded[kSlabs];
      WKVLAB_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) rounded[slab] = to_operand<T>(tiles_[c][slab]);
      WKVLAB_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto key = chunk.prepared.keys[list[i]].template tile<Side::right>(c);
        WKVLAB_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab)
          multiply_add(seen[i].at[slab], rounded[slab], key);
      }
    }
    return seen;
  }

  /// By the whole chunk's decay.
  WKVLAB_DEVICE void decay(const auto& chunk) {
    WKVLAB_UNROLL
    for (int c = 0; c < kKeyTiles; ++c) {
      Tile factors;
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; e += kRun) {
        const auto run = load_pack<kRun>(&chunk.prepared.decay[c * kTile + arch::column(e)]);
        WKVLAB_UNROLL
        for (int i = 0; i < kRun; ++i) factors.at[e + i] = run.at[i];
      }
      WKVLAB_UNROLL
      for (Tile& tile : tiles_[c]) tile = tile * factors;
    }
  }

  /// Adds keyᵀ · values, with the key decayed as in `read`.
  WKVLAB_DEVICE void write(const auto& chunk, Key key, const Values<T, kSlabs>& values) {
    WKVLAB_UNROLL
    for (int c = 0; c < kKeyTiles; ++c) {
      const auto by_channel = chunk.prepared.keys[key].template transposed_tile<Side::right>(c);
      WKVLAB_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab)
        multiply_add(tiles_[c][slab], values.at[slab], by_channel);
    }
  }

  /// Calls visit(element, key, column), with columns counted from the wave's first. The loop stays
  /// rolled, for visits that are long: each key tile comes to tiles_[0] in turn.
  template <class Visit>
  WKVLAB_DEVICE void for_each(Visit visit) {
    WKVLAB_NO_UNROLL
    for (int c = 0; c < kKeyTiles; ++c) {
      visit([&](auto visit_element) {
        WKVLAB_UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) {
          tiles_[0][slab].for_each([&](float& x, int row, int column) {
            visit_element(x, c / 2 * kBand + band::channel(c % 2, column), slab * kTile + row);
          });
        }
      });
      WKVLAB_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const Tile front = tiles_[0][slab];
        WKVLAB_UNROLL
        for (int i = 0; i + 1 < kKeyTiles; ++i) tiles_[i][slab] = tiles_[i + 1][slab];
        tiles_[kKeyTiles - 1][slab] = front;
      }
    }
  }

  /// Calls visit(element, key, column) for the first `bands` bands of keys, in straight code.
  template <class Visit>
  WKVLAB_DEVICE void for_each_in_bands(int bands, Visit visit) {
    WKVLAB_UNROLL
    for (int c = 0; c < kKeyTiles; ++c) {
      if (c / 2 >= bands) break;
      WKVLAB_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        tiles_[c][slab].for_each([&](float& x, int row, int column) {
          visit(x, c / 2 * kBand + band::channel(c % 2, column), slab * kTile + row);
        });
      }
    }
  }

  WKVLAB_DEVICE void keep(const Checkpoint<T>& checkpoint, int first_tile, int value_tiles) const {
    WKVLAB_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      WKVLAB_UNROLL
      for (int c = 0; c < kKeyTiles; ++c) {
        if (c < checkpoint.key_tiles && first_tile + slab < value_tiles)
          checkpoint.at(c, first_tile + slab) = for_right_side<T>(round_to<T>(tiles_[c][slab].at));
      }
    }
  }

 protected:
  static constexpr int kRun = arch::kRun < 4 ? arch::kRun : 4;
  Tile tiles_[kKeyTiles][kSlabs] = {};
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked
