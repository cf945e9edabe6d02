// The forward sweep, in rounds of as many chunks as a block has slots. What a wave owns changes
// from one barrier to the next:
//
//   its channels   decays the keys of all those chunks
//   its chunk      finds the scores and the inverse, for an op with the rank-one term
//   its values     carries the state through the chunks
//
// As soon as half of them are done, their slots take the next round's.
#pragma once

#include "optimized/matrix_state/chunked/fused/state.hpp"
#include "optimized/matrix_state/chunked/fused/traffic.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// Heads are padded with zeros to K, and cut into slices of K columns. `Chunks` is the work on the
/// slots: anchored/forward.hpp or tree/forward.hpp.
template <template <class, class, int, int, int> class Chunks, class Algebra, class T, int K,
          int kSlabs, int kSlots = kSegmentChunks>
class SweepBlock {
  using Work = Chunks<Algebra, T, K, kSlabs, kSlots>;
  using Slot = typename Work::Slot;
  static constexpr int kHalf = kSlots / 2;

 public:
  using Op = PlainArrays<Algebra>;
  static constexpr int kThreads = Traffic<Algebra, T, K, kSlabs>::kTeamThreads;
  static constexpr int kResident = kThreads == 256 ? 1 : 1024 / (K * kPieces<T> * kSlots);

  struct Shared {
    Slot slots[kSlots];
  };

  WKVLAB_DEVICE SweepBlock(const Sweep& sweep, const Op& op, Shared& shared)
      : traffic_(sweep, op), work_(traffic_, shared.slots), slots_(shared.slots) {}

  WKVLAB_DEVICE void run() {
    const auto& walk = traffic_.walk;
    if (walk.is_idle()) return;
    walk.begin(state_);
    Extent extent{.first_chunk = -kSlots};  // the first round only fetches
    WKVLAB_NO_UNROLL
    do {
      const Extent next = prepare(extent);
      WKVLAB_NO_UNROLL
      for (int half = 0; half < kSlots; half += kHalf) {
        WKVLAB_NO_UNROLL
        for (int i = 0; i < kHalf; ++i) {
          if (extent.has(half + i)) carry(extent.steps(half + i), slots_[half + i]);
        }
        if (half > 0) finish_copies();
        __syncthreads();
        exchange(extent, next, half);
      }
      extent = next;
    } while (extent.count > 0);
    finish_copies();
    walk.end(state_);
  }

 private:
  WKVLAB_DEVICE bool has_wide_y() const { return traffic_.op.y.dtype == DType::float32; }

  /// Returns the next extent, whose mask is read while the second half arrives.
  WKVLAB_DEVICE Extent prepare(const Extent& extent) {
    const Sweep& sweep = traffic_.sweep;
    const auto& walk = traffic_.walk;
    Extent next;
    WKVLAB_NO_UNROLL
    for (int half = 0; half < kSlots; half += kHalf) {
      if (extent.has(half)) work_.decay_keys(half);
      if (half == 0) {
        next = traffic_.template extent_from<kSlots>(extent.first_chunk + kSlots);
        finish_copies();
      }
      __syncthreads();
    }
    if (extent.count == 0) return next;
    const bool enters_segment =
        kSlots == kSegmentChunks || extent.first_chunk % kSegmentChunks == 0;
    if (enters_segment && sweep.trail.states != nullptr) {
      state_.keep(walk.checkpoint(sweep.trail, extent.first_chunk), walk.wave_column() / kTile,
                  2 * sweep.heads.value_bands());
    }
    if constexpr (Algebra::kRankOne) {
      work_.score(extent);
      __syncthreads();
    }
    return next;
  }

  WKVLAB_DEVICE void carry(const ChunkSteps& steps, Slot& slot) {
    Values<T, kSlabs> values;
    WKVLAB_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const auto arrived = slot.values.template load<Side::left, true>(traffic_.own_tile(slab));
      values.at[slab] = traffic_.in_pieces(arrived.piece[0]);
    }
    const Sums<kSlabs> y = work_.forward(slot, state_, values);
    sync_wave();
    if (__builtin_expect(!has_wide_y(), 1)) return traffic_.write_values(slot.values, y);
    if (traffic_.sweep.has_outputs)
      store_unrounded(traffic_.chunk_of(steps), y, traffic_.op.y, traffic_.walk.wave_column());
  }

  /// Stores the outputs of half a round, and starts to fetch the chunks that take their slots.
  WKVLAB_DEVICE void exchange(const Extent& extent, const Extent& next, int half) const {
    const auto traffic = traffic_.anew();
    const int column = traffic.walk.first_column;
    if (traffic.sweep.has_outputs && !has_wide_y()) {
      WKVLAB_UNROLL
      for (int c = half; c != half + kHalf; ++c)
        traffic.flush_values(slots_[c].values, traffic.op.y, extent.steps(c), column);
    }
    WKVLAB_UNROLL
    for (int c = half; c != half + kHalf; ++c) {
      traffic.fetch_v(slots_[c].values, next.steps(c), column);
      traffic.fetch_keys(slots_[c], next.steps(c));
    }
  }

  const Traffic<Algebra, T, K, kSlabs> traffic_;
  Work work_;
  Slot* const slots_;
  State<T, K, kSlabs, Work::kDecaysApart> state_;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
