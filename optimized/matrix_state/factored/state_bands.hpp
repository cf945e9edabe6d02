// The rows of a segment's S and dS for one band of keys, in shared memory, where all the waves of
// the key gradients read them.
#pragma once

#include "optimized/matrix_state/factored/segment.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// The gradients of one band: of q and k as the readers use them, and of the writer b.
template <int kCount>
struct BandGradients {
  Band of_readers[kCount] = {};
  Band of_writer = {};
};

WKVLAB_DEVICE void add_to(Band& sums, const Operand<Bfloat16>& rows,
                          const Operand<Bfloat16> (&by_channel)[2]) {
  WKVLAB_UNROLL
  for (int half = 0; half < 2; ++half) multiply_add(sums.half[half], rows, by_channel[half]);
}

/// Adds weights · keys, for the band of the keys that starts at this tile.
template <int N>
WKVLAB_DEVICE void add_to(Band& sums, const RoundedTile<Bfloat16>& weights, Rows<N>& keys,
                          int first_tile = 0) {
  add_to(sums, to_operand<Bfloat16>(weights),
         {keys.template transposed_tile<Side::right>(first_tile),
          keys.template transposed_tile<Side::right>(first_tile + 1)});
}

template <int N>
WKVLAB_DEVICE Band tiles_of(Rows<N>& keys, int first_tile = 0) {
  return {as_sums(keys.template tile<Side::left>(first_tile)),
          as_sums(keys.template tile<Side::left>(first_tile + 1))};
}

template <int N>
class StateBands {
  static constexpr int kTiles = N / kTile;

 public:
  /// By the whole block, for the keys from `first` on. Columns past V are zeros.
  WKVLAB_DEVICE void start(const SegmentPlace<N>& place, const Head& head, int first) {
    at_start_.start(place, place.pass.states, head, first);
    gradient_at_end_.start(place, place.pass.state_gradients, head, first);
  }

  /// The states' terms in segment.hpp's equations, without their decays and factors.
  template <int kCount>
  WKVLAB_DEVICE BandGradients<kCount> times(Rows<N> (&d_reads)[kCount], Rows<N>& written) const {
    BandGradients<kCount> d;
    WKVLAB_UNROLL_UNLESS_AMD_AND(true)
    for (int j = 0; j < kTiles; ++j) {
      const Operand<Bfloat16> S[2] = {at_start_.tile(j, 0), at_start_.tile(j, 1)};
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n)
        add_to(d.of_readers[n], d_reads[n].template tile<Side::left>(j), S);
      add_to(d.of_writer, written.template tile<Side::left>(j),
             {gradient_at_end_.tile(j, 0), gradient_at_end_.tile(j, 1)});
    }
    return d;
  }

  /// Adds Σ S ⊙ dS of each key of one half to the diagonal. The waves share out the columns.
  WKVLAB_DEVICE void add_whole_paths(Tile& sums, int half, int wave) const {
    WKVLAB_UNROLL
    for (int j = 0; j < kTiles; j += kSegmentChunks)
      multiply_add(sums, at_start_.tile(j + wave, half), gradient_at_end_.tile(j + wave, half));
  }

 private:
  /// In the checkpoints' own layout.
  struct OfOne {
    alignas(kBankRow) RoundedTile<Bfloat16> tiles[kTiles][2][kWaveSize];

    WKVLAB_DEVICE Operand<Bfloat16> tile(int value_tile, int half) const {
      return to_operand<Bfloat16>(for_right_side(tiles[value_tile][half][pinned_lane()]));
    }

    WKVLAB_DEVICE void start(const SegmentPlace<N>& place, const Checkpoints& all, const Head& head,
                             int first) {
      constexpr int kPairBytes = sizeof(tiles[0]);
      constexpr int kRowBytes = N / kBand * kPairBytes;
      constexpr int kPairsAtOnce = kSegmentChunks * kWaveSize * Array::kPackBytes / kPairBytes;
      const int pair = pinned_thread() * Array::kPackBytes / kPairBytes;
      const int byte = pinned_thread() * Array::kPackBytes % kPairBytes;
      const std::byte* from = all.of<N>(place.pass.keys.heads, place.slot, head.h) +
                              (pair * kRowBytes + first / kBand * kPairBytes + byte);
      WKVLAB_UNROLL
      for (int j = 0; j < kTiles; j += kPairsAtOnce) {
        start_copy(reinterpret_cast<std::byte*>(tiles[pair + j]) + byte,
                   from + Index{j} * kRowBytes, pair + j < place.value_tiles());
      }
    }
  };

  OfOne at_start_, gradient_at_end_;
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
