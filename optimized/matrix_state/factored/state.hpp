// The 32 columns of a head's state that one wave keeps in its registers. It is held transposed, and
// so are a chunk's values: a tile's rows are columns of the state.
#pragma once

#include <array>

#include "optimized/matrix_state/factored/scores.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

template <int N>
class WaveState {
  static constexpr int kKeyTiles = N / kTile;

 public:
  /// The product of each of these keys with the state.
  template <class... Several>
  WKVLAB_DEVICE auto read(Several&... keys) const {
    std::array<Band, sizeof...(keys)> seen{};
    WKVLAB_UNROLL
    for (int c = 0; c < kKeyTiles; ++c) {
      int i = 0;
      ((seen[i] = add_product(seen[i], tiles_[c], keys.template tile<Side::right>(c)), ++i), ...);
    }
    return seen;
  }

  WKVLAB_DEVICE void decay(float factor) {
    WKVLAB_UNROLL
    for (Band& tiles : tiles_) tiles = tiles * factor;
  }

  WKVLAB_DEVICE void decay(const Steps* by_key) {
    WKVLAB_UNROLL
    for (int c = 0; c < kKeyTiles; ++c) tiles_[c] = tiles_[c] * by_key[c].by_column();
  }

  /// Adds keysᵀ · values.
  WKVLAB_DEVICE void write(Rows<N>& keys, const Band& values) {
    const Operand<Bfloat16> rounded[2] = {to_operand<Bfloat16>(values.half[0]),
                                          to_operand<Bfloat16>(values.half[1])};
    WKVLAB_UNROLL
    for (int c = 0; c < kKeyTiles; ++c) {
      const auto by_channel = keys.template transposed_tile<Side::right>(c);
      WKVLAB_UNROLL
      for (int half = 0; half < 2; ++half)
        multiply_add(tiles_[c].half[half], rounded[half], by_channel);
    }
  }

  /// The key gradients sum over values, so they want the tiles the right way round.
  WKVLAB_DEVICE void keep(std::byte* to) const {
    auto* tiles = reinterpret_cast<RoundedTile<Bfloat16>*>(to) + pinned_lane();
    WKVLAB_UNROLL
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      Tile turned{};
      multiply_add(turned, identity(),
                   to_operand<Bfloat16>(tiles_[i % kKeyTiles].half[i / kKeyTiles]));
      tiles[i * kWaveSize] = for_right_side(round_to<Bfloat16>(turned.at));  // NOLINT(*-widening-*)
    }
  }

  WKVLAB_DEVICE void fill(float value) {
    WKVLAB_UNROLL
    for (Band& tiles : tiles_) tiles = Band{} + value;
  }

  /// Calls visit(element, stored element) for those that lie within an array [rows,H,K,V]. The keys
  /// are in the order of `Prepared`. The loop stays rolled, since it is long: each key tile comes
  /// to tiles_[0] in turn.
  template <class Prepared, class Visit>
  WKVLAB_DEVICE void pair_with(const View& view, Index row, Index head, int first_column,
                               Visit visit) {
    const int keys = static_cast<int>(view.shape[2]);
    const int columns = static_cast<int>(view.shape[3]) - first_column;
    WKVLAB_NO_UNROLL
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Index offsets[2 * arch::kElements];  // found once for all dtypes
      unsigned inside = 0;
      WKVLAB_UNROLL
      for (int i = 0; i < 2 * arch::kElements; ++i) {
        const int key = Prepared::channel(tile, arch::column(i % arch::kElements));
        const int column = i / arch::kElements * kTile + arch::row(i % arch::kElements);
        offsets[i] = view.offset(row, head, key, first_column + column);
        inside |= (key < keys && column < columns ? 1U : 0U) << i;
      }
      with_typed_data(view, [&](auto* data) {
        WKVLAB_UNROLL
        for (int i = 0; i < 2 * arch::kElements; ++i) {
          if ((inside >> i & 1U) != 0)
            visit(tiles_[0].half[i / arch::kElements].at[i % arch::kElements], data[offsets[i]]);
        }
      });
      const Band front = tiles_[0];
      WKVLAB_UNROLL
      for (int c = 0; c + 1 < kKeyTiles; ++c) tiles_[c] = tiles_[c + 1];
      tiles_[kKeyTiles - 1] = front;
    }
  }

 private:
  Band tiles_[kKeyTiles] = {};
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
