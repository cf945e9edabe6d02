// The state before each chunk of a segment, for a wave that owns 16 channels. The backward pass
// wants them last to first, so the wave replays the segment from its checkpoint and holds them,
// rounded: in shared memory where that has room, and otherwise in registers.
#pragma once

#include "optimized/matrix_state/chunked/fused/traffic.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// The chunks of a segment that a replay crosses.
inline constexpr int kCrossed = kSegmentChunks - 1;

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

/// A block's states before its first three chunks. Each thread reads only what it wrote.
template <class T, int K>
struct StateShelves {
  Words words[kCrossed][K / kTile][kPieces<T>][2 * K];
};

struct NoShelves {};

template <class T, int K, class Shelves>
class HeldStates {
  static constexpr int kTiles = K / kTile;
  static constexpr bool kInRegisters = std::is_same_v<Shelves, NoShelves>;

 public:
  /// Starts to load the checkpoint.
  WKVLAB_DEVICE HeldStates(const auto& traffic, const Extent& extent, Shelves& shelves)
      : shelves_(shelves) {
    fetch(traffic, extent);
  }

  /// The state before the last chunk is then at hand.
  template <class Algebra, class Slot>
  WKVLAB_DEVICE void replay(Crossing<T, Slot> (&crossings)[kCrossed]) {
    WKVLAB_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      Tile state = from_checkpoint(held_[0][j]);
      WKVLAB_UNROLL
      for (int c = 0; c < kCrossed; ++c) {
        const RoundedTile<T> before = round_to<T>(state.at);
        if constexpr (kInRegisters) {
          if (c > 0) held_[kCrossed - c][j] = before;
        } else {
          WKVLAB_UNROLL
          for (int p = 0; p < kPieces<T>; ++p) shelved(c, j, p) = before.piece[p];
        }
        crossings[c].state = &state;
        crossings[c].j = j;
        Algebra::replay(crossings[c]);
      }
      held_[0][j] = round_to<T>(state.at);
    }
  }

  /// Moves on from the state before chunk c to the one before that. Registers hold only three, so
  /// the checkpoint is then fetched again.
  WKVLAB_DEVICE void leave(const auto& traffic, const Extent& extent, int c) {
    if constexpr (!kInRegisters) {
      if (c == 0) return;
      WKVLAB_UNROLL
      for (int i = 0; i < kTiles * kPieces<T>; ++i)
        held_[0][i % kTiles].piece[i / kTiles] = shelved(c - 1, i % kTiles, i / kTiles);
    } else if (c == 1) {
      fetch(traffic, extent);
    } else {
      WKVLAB_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i)
        held_[i / kTiles][i % kTiles] = held_[i / kTiles + 1][i % kTiles];
    }
  }

  /// Before the tiles of chunk c's state are used.
  WKVLAB_DEVICE void enter(int c) {
    if (!kInRegisters || c > 0) return;
    WKVLAB_UNROLL
    for (RoundedTile<T>& x : held_[0]) x = round_to<T>(from_checkpoint(x).at);
  }

  /// Tile j of the state at hand, with a row for each channel.
  WKVLAB_DEVICE Operand<T> tile(int j) const { return to_operand<T>(held_[0][j]); }

 private:
  /// Each lane takes four neighbouring channels, since those lie together in a checkpoint.
  WKVLAB_DEVICE void fetch(const auto& traffic, const Extent& extent) {
    const auto checkpoint = traffic.walk.checkpoint(traffic.sweep.trail, extent.first_chunk);
    const int value_tiles = extent.count > 0 ? 2 * traffic.sweep.heads.value_bands() : 0;
    const int wave = traffic.own_tile();
    const int lane = lane_index();
    const int key_tile = wave / 2 * 2 + lane % 2;
    const int first = key_tile * kWaveSize + lane / 4 * 4 + wave % 2 * 2 + lane / 2 % 2;
    const int stride = checkpoint.key_tiles * kWaveSize;
    const RoundedTile<T>* from = checkpoint.tiles + first;
    WKVLAB_UNROLL
    for (int j = 0; j < kTiles; ++j, from += stride) {
      WKVLAB_UNROLL
      for (int p = 0; p < kPieces<T>; ++p) {
        held_[0][j].piece[p] = load_words_if(key_tile < checkpoint.key_tiles && j < value_tiles,
                                             reinterpret_cast<const char*>(&from->piece[p]));
      }
    }
  }

  /// A product with a permutation transposes the tile, and puts its channels in order.
  static WKVLAB_DEVICE Tile from_checkpoint(const RoundedTile<T>& kept) {
    const auto order = ones_where([](int channel, int column) {
      return channel == column % 8 / 2 * 4 + column / 8 * 2 + column % 2;
    });
    Tile state{};
    exact_multiply_add<T>(state, order, to_operand<T>(for_right_side<T>(kept)));
    return state;
  }

  WKVLAB_DEVICE Words& shelved(int c, int j, int piece) const {
    return shelves_.words[c][j][piece][thread_index() & (2 * K - 1)];
  }

  Shelves& shelves_;
  RoundedTile<T> held_[kInRegisters ? kCrossed : 1][kTiles];
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
