// The sweep's work on its slots, for an op with the rank-one term.
#pragma once

#include "optimized/matrix_state/chunked/fused/anchored/prepare.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

template <class Algebra, class T, int K, int kSlabs, int kSlots>
class AnchoredChunks {
  using Mover = Traffic<Algebra, T, K, kSlabs>;

 public:
  static constexpr bool kDecaysApart = true;

  /// Four blocks with heads of 64 fill Hopper's shared memory to the byte.
  struct Slot {
    Table<T, K> keys[kKeys];
    Table<Bfloat16, K> values;  ///< The outputs take their place.
    union {
      DecayTable<K> w;
      Scored<T, K> scored;
    };
  };

  WKVLAB_DEVICE AnchoredChunks(const Mover& traffic, Slot* slots)
      : traffic_(traffic), slots_(slots), feedback_(traffic.walk.feedback(0)) {
    stride_ = static_cast<int>(traffic.sweep.heads.H) * feedback_.count;
    if (traffic.sweep.trail.feedback == nullptr) feedback_.count = 0;
    WKVLAB_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab)
      w_offset_[slab] = traffic.per_channel(traffic.op.w_offset, slab);
  }

  /// Of half a round. Other waves are still reading w, so lane c of each kSlots keeps chunk c's
  /// whole decay for now.
  WKVLAB_DEVICE void decay_keys(int first) {
    WKVLAB_UNROLL
    for (int i = 0; i < kSlots / 2 * kSlabs; ++i) {
      const int slab = i / (kSlots / 2);
      const int c = first + i % (kSlots / 2);
      const auto [whole] = decay_in_place<1>(traffic_, slots_ + c, w_offset_[slab], slab);
      whole_[slab] =
          each([&](float x, float kept) { return lane_index() % kSlots == c ? x : kept; }, whole,
               whole_[slab]);
    }
  }

  WKVLAB_DEVICE void score(const Extent& extent) const {
    WKVLAB_UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) {
      float& to = slots_[lane_index() % kSlots].scored.decay[traffic_.own_channel(i % 2, i / 2)];
      if (lane_index() % 4 < kSlots) to = whole_[i / 2].at[i % 2];
    }
    // Where there are waves to spare they take turns, which evens out the load on their schedulers.
    constexpr int kWaves = Mover::kTeamWaves;
    const int c = (traffic_.walk.wave + (kWaves > kSlots ? extent.first_chunk : 0)) & (kWaves - 1);
    if (extent.has(c)) score_chunk<Algebra>(slots_[c].keys, slots_[c].scored);
  }

  /// For each chunk in turn.
  WKVLAB_DEVICE Sums<kSlabs> forward(Slot& slot, auto& S, const Values<T, kSlabs>& V) {
    const auto keep = [&](int slab, const RoundedTile<T>& z) {
      feedback_.put(traffic_.walk.wave_column() / kTile + slab, z);
    };
    Tables<T, K> tables(slot);
    S.cross(tables.decay);
    const Sums<kSlabs> Y =
        Algebra::forward(ChunkScores<Algebra, T, Tables<T, K>, decltype(keep)>{tables, keep}, S, V);
    feedback_.offset += stride_;
    return Y;
  }

 private:
  const Mover traffic_;
  Slot* const slots_;
  Feedback<T> feedback_;
  int stride_;
  PerStep w_offset_[kSlabs];
  PerStep whole_[kSlabs] = {};
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
