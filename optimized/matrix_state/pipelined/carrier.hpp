// A wave that carries 16 columns of the state through the prepared chunks. Its instructions, one
// after another, set the pace of the whole sweep, so it works out no address that it can step to.
#pragma once

#include "optimized/matrix_state/chunked/plain_arrays.hpp"
#include "optimized/matrix_state/pipelined/slot.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

/// Stores a wave's y or dv through shared memory, a turn late, so that nothing waits for that trip.
class Outputs {
 public:
  /// `first` is the chunk that comes first, and `direction` is 1 or −1.
  WKVLAB_DEVICE Outputs(SharedTiles<T, kTile>& tile, const Array& to, const Chunk<T>& first,
                        int direction, int first_column, bool is_wanted)
      : tile_(tile),
        stride_(Index{direction} * kTile * to.bytes[1]),
        place_(first.pack(to, step(), (first_column + column()) / 8U) - stride_),
        own_bit_(is_wanted && first_column + column() < to.channels ? 1U << step() : 0) {}

  /// This lane's share of the last `put`.
  WKVLAB_DEVICE Words take() const { return tile_.group(0, step(), column()); }

  WKVLAB_DEVICE void store(Words taken) {
    store_words_if((exists_ & own_bit_) != 0, place_, taken, (active_ & own_bit_) != 0);
    place_ += stride_;
  }

  WKVLAB_DEVICE void put(const Tile& outputs, unsigned exists, unsigned active) {
    sync_wave();
    tile_.put<true>(0, round_to<T>(outputs.at));
    sync_wave();
    exists_ = exists;
    active_ = active;
  }

 private:
  static WKVLAB_DEVICE int step() { return lane_index() % kTile; }
  static WKVLAB_DEVICE int column() { return lane_index() / kTile * 8; }

  SharedTiles<T, kTile>& tile_;
  const Index stride_;
  char* place_;
  const unsigned own_bit_;
  unsigned exists_ = 0, active_ = 0;
};

template <class Algebra, class Shape>
class Carrier {
  using Steps = Walk<T, Shape::kColumns, 1, 1>;

 public:
  WKVLAB_DEVICE Carrier(const Steps& walk, const PlainArrays<Algebra>& op,
                        Ring<Algebra, Shape>& ring)
      : walk_(walk), sweep_(walk.sweep), op_(op), ring_(ring) {}

  WKVLAB_DEVICE void run() {
    walk_.begin(state_);
    if constexpr (!Shape::kHasOutputs) {
      WKVLAB_NO_UNROLL
      for (int turn = 0; turn < walk_.chunks; ++turn) cross<false>();
    } else if (sweep_.reversed) {
      carry<true>();
    } else {
      carry<false>();
    }
    walk_.end(state_);
  }

 private:
  struct Crossing {
    Sums<1> outputs;
    RoundedTile<T> z;
    unsigned exists, active;
  };

  /// Moves the state across the next chunk.
  template <bool kReversed>
  WKVLAB_DEVICE Crossing cross() {
    auto& slot = ring_.slots[index_];
    ring_.filled[index_].wait(lap_);
    Crossing found{.exists = slot.exists, .active = slot.active};
    const Values<T, 1> values{
        {slot.values[walk_.wave / 2].template transposed_tile<Side::left>(walk_.wave % 2)}};
    const auto keep = [&](int /*slab*/, const RoundedTile<T>& z) { found.z = z; };
    auto tables = slot.tables();
    const ChunkScores<Algebra, T, decltype(tables), decltype(keep)> scores{tables, keep};
    if constexpr (kReversed) {
      found.outputs = Algebra::backward(scores, state_, values);
    } else {
      found.outputs = Algebra::forward(scores, state_, values);
    }
    ring_.carried[index_].arrive();
    if (++index_ == Shape::kSlots) {
      index_ = 0;
      ++lap_;
    }
    return found;
  }

  template <bool kReversed>
  WKVLAB_DEVICE void carry() {
    constexpr int kDirection = kReversed ? -1 : 1;
    const int tile = walk_.wave_column() / kTile;
    const int first = walk_.first_chunk(0);
    const Feedback<T> feedback = walk_.feedback(first);
    const bool keeps_z = feedback.all != nullptr && tile / 2 < feedback.count;
    auto* z_band = keeps_z ? feedback.all + feedback.offset + tile / 2 : nullptr;
    const Index z_stride = keeps_z ? kDirection * sweep_.heads.H * feedback.count : 0;
    const bool is_wide = !kReversed && sweep_.has_outputs && op_.y.dtype == DType::float32;
    Outputs outputs(ring_.outputs[walk_.wave], kReversed ? op_.dv : op_.y, walk_.chunk(first),
                    kDirection, walk_.wave_column(), sweep_.has_outputs && !is_wide);

    WKVLAB_NO_UNROLL
    for (int turn = 0; turn < walk_.chunks;) {
      const int entry = first + kDirection * turn;  // into a segment
      if (sweep_.trail.states != nullptr)
        state_.keep(walk_.checkpoint(sweep_.trail, entry), tile, 2 * sweep_.heads.value_bands());
      const int end = turn + (kReversed ? entry % kSegmentChunks + 1
                                        : std::min(+kSegmentChunks, walk_.chunks - turn));
      WKVLAB_NO_UNROLL
      for (; turn < end; ++turn, z_band += z_stride) {
        const Words last = outputs.take();
        const Crossing found = cross<kReversed>();
        outputs.store(last);
        outputs.put(found.outputs.at[0], found.exists, found.active);
        if (keeps_z) z_band->put_by_lanes(tile % 2, found.z);
        if (__builtin_expect(is_wide, 0))
          store_unrounded(walk_.chunk(turn), found.outputs, op_.y, walk_.wave_column());
      }
    }
    outputs.store(outputs.take());
  }

  const Steps& walk_;
  const Sweep& sweep_;
  const PlainArrays<Algebra>& op_;
  Ring<Algebra, Shape>& ring_;
  WaveState<T, Shape::K, 1> state_;
  int index_ = 0, lap_ = 0;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
