// The state before each chunk of a segment, for a wave that owns 16 channels. The backward pass
// wants them last to first, so the wave replays the segment from its checkpoint and holds them in
// registers, rounded.
#pragma once

#include "optimized/matrix_state/chunked/fused/traffic.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// What the algebra's `replay` takes, for one tile of a state and one chunk.
template <class T, class Slot>
struct Crossing {
  Slot* slot;
  PerStep factors;  ///< The chunk's decay.
  Operand<T> writers[2];
  Tile* state;
  int j;

  WKVLAB_DEVICE void decay() { *state = *state * factors; }
  WKVLAB_DEVICE void write(Key key, Value value) {
    multiply_add(*state, writers[pair_of(key)], slot->template values<true>(value, j));
  }
};

/// Each row's element of the diagonal in the lane that has it, and zero in the others.
WKVLAB_DEVICE PerStep own_diagonal(const Tile& x) {
  PerStep diagonal{};
  WKVLAB_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (arch::row(0) == arch::column(i % 2)) diagonal.at[i / 2] = x.at[i % 2 + i / 2 * 6];
  }
  return diagonal;
}

template <class T, int K>
class HeldStates {
  static constexpr int kTiles = K / kTile;
  static constexpr int kHeld = kSegmentChunks - 1;

 public:
  /// Starts to load the wave's channels of a checkpoint. Each lane takes four neighbouring ones,
  /// since those lie together there.
  WKVLAB_DEVICE void fetch(const auto& traffic, const Extent& extent) {
    const auto checkpoint = traffic.walk.checkpoint(traffic.sweep.trail, extent.first_chunk);
    const int value_tiles = extent.count > 0 ? 2 * traffic.sweep.heads.value_bands() : 0;
    const int wave = traffic.own_tile();
    const int lane = lane_index();
    const int key_tile = wave / 2 * 2 + lane % 2;
    const RoundedTile<T>* from =
        checkpoint.tiles + key_tile * kWaveSize + lane / 4 * 4 + wave % 2 * 2 + lane / 2 % 2;
    WKVLAB_UNROLL
    for (int j = 0; j < kTiles; ++j, from += checkpoint.key_tiles * kWaveSize) {
      WKVLAB_UNROLL
      for (int p = 0; p < kPieces<T>; ++p) {
        held_[kHeld - 1][j].piece[p] =
            load_words_if(key_tile < checkpoint.key_tiles && j < value_tiles,
                          reinterpret_cast<const char*>(&from->piece[p]));
      }
    }
  }

  /// Asks the cache for a segment's checkpoint.
  static WKVLAB_DEVICE void prefetch(const auto& traffic, const Extent& extent) {
    constexpr int kLineTiles = 128 / sizeof(RoundedTile<T>);
    const auto checkpoint = traffic.walk.checkpoint(traffic.sweep.trail, extent.first_chunk);
    const int all = checkpoint.key_tiles * 2 * traffic.sweep.heads.value_bands() * kWaveSize;
    const int mine = thread_index() * kLineTiles;
    if (extent.count > 0 && mine < all) WKVLAB_TARGET::prefetch(checkpoint.tiles + mine);
  }

  /// After `fetch`.
  template <class Algebra, class Slot>
  WKVLAB_DEVICE void replay(Crossing<T, Slot> (&crossings)[kHeld]) {
    WKVLAB_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      Tile state = from_checkpoint(held_[kHeld - 1][j]);
      WKVLAB_UNROLL
      for (int c = 0; c < kHeld; ++c) {
        crossings[c].state = &state;
        crossings[c].j = j;
        Algebra::replay(crossings[c]);
        held_[kHeld - 1 - c][j] = round_to<T>(state.at);
      }
    }
  }

  /// Tile j of the latest state that is held, with a row for each channel.
  WKVLAB_DEVICE Operand<T> tile(int j) const { return to_operand<T>(held_[0][j]); }

  /// Lets go of that state. Registers hold only three, so the first is fetched again after this.
  WKVLAB_DEVICE void drop() {
    WKVLAB_UNROLL
    for (int i = 0; i < (kHeld - 1) * kTiles; ++i)
      held_[i / kTiles][i % kTiles] = held_[i / kTiles + 1][i % kTiles];
  }

  /// For when that fetched one has become the latest.
  WKVLAB_DEVICE void put_in_order() {
    WKVLAB_UNROLL
    for (RoundedTile<T>& x : held_[0]) x = round_to<T>(from_checkpoint(x).at);
  }

 private:
  /// A product with a permutation transposes the tile, and puts its channels in order.
  static WKVLAB_DEVICE Tile from_checkpoint(const RoundedTile<T>& kept) {
    const auto order = ones_where([](int channel, int column) {
      return channel == column % 8 / 2 * 4 + column / 8 * 2 + column % 2;
    });
    Tile state{};
    exact_multiply_add<T>(state, order, to_operand<T>(for_right_side<T>(kept)));
    return state;
  }

  RoundedTile<T> held_[kHeld][kTiles];
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
