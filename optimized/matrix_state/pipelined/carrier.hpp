// A wave that carries 16 columns of the state through the prepared chunks.
#pragma once

#include "optimized/matrix_state/chunked/plain_arrays.hpp"
#include "optimized/matrix_state/pipelined/results.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

/// The values in the columns of a span's M, which are zeros. The terms with them are left out.
struct NoValues {
  friend WKVLAB_DEVICE NoValues operator*(const Triangle<T, false>& /*scores*/, NoValues none) {
    return none;
  }
  friend WKVLAB_DEVICE Sums<1> operator+(const Sums<1>& sums, NoValues /*none*/) { return sums; }
};

template <int K>
struct CarriedState : WaveState<T, K, 1> {
  using WaveState<T, K, 1>::write;
  WKVLAB_DEVICE void write(const auto& /*chunk*/, Key /*key*/, NoValues /*none*/) {}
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
      const bool has_values = walk_.wave_column() < sweep_.heads.V;
      WKVLAB_NO_UNROLL
      for (int turn = 0; turn < walk_.chunks; ++turn) {
        if (has_values) {
          cross<false>();
        } else {
          cross<false, false>();
        }
      }
    } else if (sweep_.reversed) {
      carry<true, NarrowOutputs>(op_.dv);
    } else if (sweep_.has_outputs && op_.y.dtype == DType::float32) {
      carry<false, WideOutputs>(op_.y);
    } else {
      carry<false, NarrowOutputs>(op_.y);
    }
    walk_.end(state_);
  }

 private:
  /// Moves the state across the next chunk.
  template <bool kReversed, bool kHasValues = true>
  WKVLAB_DEVICE Crossing cross() {
    auto& slot = ring_.slots[index_];
    PhaseBarrier& carried = ring_.carried[index_];
    ring_.filled[index_].wait(lap_);
    if (++index_ == Shape::kSlots) {
      index_ = 0;
      ++lap_;
    }
    Crossing found{.exists = slot.exists, .active = slot.active};
    std::conditional_t<kHasValues, Values<T, 1>, NoValues> values;
    if constexpr (kHasValues)
      values.at[0] =
          slot.values[walk_.wave / 2].template transposed_tile<Side::left>(walk_.wave % 2);
    const auto keep = [&](int /*slab*/, const RoundedTile<T>& z) { found.z = z; };
    auto tables = slot.tables();
    const ChunkScores<Algebra, T, decltype(tables), decltype(keep)> scores{tables, keep};
    if constexpr (kReversed) {
      found.outputs = Algebra::backward(scores, state_, values).at[0];
    } else {
      found.outputs = Algebra::forward(scores, state_, values).at[0];
    }
    carried.arrive();
    return found;
  }

  template <bool kReversed, class Outputs>
  WKVLAB_DEVICE void carry(const Array& to) {
    constexpr int kDirection = kReversed ? -1 : 1;
    const int tile = walk_.wave_column() / kTile;
    const int first = walk_.first_chunk(0);
    const Destination destination{to, walk_.chunk(first), walk_.wave_column(),
                                  to.bytes[1] * kDirection * kTile, sweep_.has_outputs};
    Outputs outputs(destination, ring_.outputs[walk_.wave]);
    KeptFeedback feedback(walk_.feedback(first), tile, kDirection * sweep_.heads.H);
    WKVLAB_NO_UNROLL
    for (int turn = 0; turn < walk_.chunks;) {
      const int entry = first + kDirection * turn;  // into a segment
      if (sweep_.trail.states != nullptr)
        state_.keep(walk_.checkpoint(sweep_.trail, entry), tile, 2 * sweep_.heads.value_bands());
      const int end = turn + (kReversed ? entry % kSegmentChunks + 1
                                        : std::min(+kSegmentChunks, walk_.chunks - turn));
      WKVLAB_NO_UNROLL
      for (; turn < end; ++turn) {
        outputs.begin_turn();
        const Crossing found = cross<kReversed>();
        outputs.put(found);
        feedback.put(found.z);
      }
    }
    outputs.finish();
  }

  const Steps& walk_;
  const Sweep& sweep_;
  const PlainArrays<Algebra>& op_;
  Ring<Algebra, Shape>& ring_;
  CarriedState<Shape::K> state_;
  int index_ = 0, lap_ = 0;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
