// How a carrying wave stores what it finds. Its instructions, one after another, set the pace of
// the whole sweep, so each of these steps to its next address rather than work it out.
#pragma once

#include "optimized/matrix_state/pipelined/slot.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

/// What a wave finds as it crosses a chunk.
struct Crossing {
  Tile outputs;  ///< With a row for each value.
  RoundedTile<T> z;
  unsigned exists, active;
};

/// Where a wave's y or dv goes.
struct Destination {
  const Array& array;
  Chunk<T> first;
  int first_column;
  Index stride;  ///< In bytes, from one chunk to the next that is crossed.
  bool is_wanted;
};

/// bfloat16 outputs become rows in shared memory. They are stored a turn late, so that nothing
/// waits for that trip.
class NarrowOutputs {
 public:
  WKVLAB_DEVICE NarrowOutputs(const Destination& to, SharedTiles<T, kTile>& tile)
      : tile_(tile),
        stride_(to.stride),
        place_(to.first.pack(to.array, step(), (to.first_column + column()) / 8U) - stride_),
        own_bit_(to.is_wanted && to.first_column + column() < to.array.channels ? 1U << step()
                                                                                : 0) {}

  WKVLAB_DEVICE void begin_turn() { last_ = tile_.group(0, step(), column()); }

  WKVLAB_DEVICE void put(const Crossing& found) {
    store_last();
    sync_wave();
    tile_.put<true>(0, round_to<T>(found.outputs.at));
    sync_wave();
    exists_ = found.exists;
    active_ = found.active;
  }

  WKVLAB_DEVICE void finish() {
    begin_turn();
    store_last();
  }

 private:
  static WKVLAB_DEVICE int step() { return lane_index() % kTile; }
  static WKVLAB_DEVICE int column() { return lane_index() / kTile * 8; }

  WKVLAB_DEVICE void store_last() {
    store_words_if((exists_ & own_bit_) != 0, place_, last_, (active_ & own_bit_) != 0);
    place_ += stride_;
  }

  SharedTiles<T, kTile>& tile_;
  const Index stride_;
  char* place_;
  const unsigned own_bit_;
  Words last_{};
  unsigned exists_ = 0, active_ = 0;
};

/// float32 outputs go straight from the registers, with no rounding on the way.
class WideOutputs {
 public:
  WKVLAB_DEVICE WideOutputs(const Destination& to, SharedTiles<T, kTile>& /*tile*/)
      : to_(to), place_(to.first.pack(to.array, 0, to.first_column / 4U)) {}

  WKVLAB_DEVICE void begin_turn() {}

  WKVLAB_DEVICE void put(Crossing found) {
    found.outputs.for_each([&](float x, int column, int t) {
      auto* row = reinterpret_cast<float*>(place_ + t * to_.array.bytes[1]);
      if ((found.exists >> t & 1U) != 0 && to_.first_column + column < to_.array.channels)
        row[column] = (found.active >> t & 1U) != 0 ? x : 0;
    });
    place_ += to_.stride;
  }

  WKVLAB_DEVICE void finish() {}

 private:
  const Destination& to_;
  char* place_;
};

/// Keeps a wave's z or dz in the trail. There a tile is four runs of words, with one from each
/// lane.
class KeptFeedback {
 public:
  WKVLAB_DEVICE KeptFeedback(const Feedback<T>& first, int tile, Index chunks_apart)
      : stride_(chunks_apart * first.count * 2 * kWords * kWaveSize) {
    if (first.all == nullptr || tile / 2 >= first.count) return;
    place_ = reinterpret_cast<std::uint32_t*>(first.all + first.offset) +
             (tile * kWords * kWaveSize + lane_index());
  }

  WKVLAB_DEVICE void put(const RoundedTile<T>& z) {
    if (place_ == nullptr) return;
    WKVLAB_UNROLL
    for (Index i = 0; i < kWords; ++i) place_[i * kWaveSize] = z.piece[0].at[i];
    place_ += stride_;
  }

 private:
  static constexpr int kWords = sizeof(RoundedTile<T>) / sizeof(std::uint32_t);
  const Index stride_;
  std::uint32_t* place_ = nullptr;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
