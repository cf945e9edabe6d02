// The forward sweep, a segment of four chunks at a time. Every wave has the same work in each
// phase, and only what it owns changes from one barrier to the next:
//
//   its channels   decays the keys of all four chunks
//   its chunk      finds the scores and the inverse, for an op with the rank-one term
//   its values     carries the state through the chunks
//
// As soon as two chunks are done, their slots take the next segment's.
#pragma once

#include "optimized/matrix_state/chunked/fused/state.hpp"
#include "optimized/matrix_state/chunked/fused/traffic.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// Heads are padded with zeros to K, and cut into slices of K columns. `Chunks` is the work on the
/// slots: anchored/forward.hpp or tree/forward.hpp.
template <template <class, class, int, int> class Chunks, class Algebra, class T, int K, int kSlabs>
class SweepBlock {
  using Work = Chunks<Algebra, T, K, kSlabs>;
  using Slot = typename Work::Slot;

 public:
  using Op = PlainArrays<Algebra>;
  static constexpr int kThreads = Traffic<Algebra, T, K, kSlabs>::kTeamThreads;
  static constexpr int kResident = 256 / K / kPieces<T>;

  struct Shared {
    Slot slots[kSegmentChunks];
  };

  WKVLAB_DEVICE SweepBlock(const Sweep& sweep, const Op& op, Shared& shared)
      : traffic_(sweep, op), work_(traffic_, shared.slots), slots_(shared.slots) {}

  WKVLAB_DEVICE void run() {
    const auto& walk = traffic_.walk;
    if (walk.is_idle()) return;
    walk.begin(state_);
    Extent extent{.first_chunk = -kSegmentChunks};  // the first round only fetches
    WKVLAB_NO_UNROLL
    do {
      const Extent next = prepare(extent);
      WKVLAB_NO_UNROLL
      for (int pair = 0; pair < kSegmentChunks; pair += 2) {
        WKVLAB_NO_UNROLL
        for (int i = 0; i < 2; ++i) {
          if (extent.has(pair + i)) carry(extent.steps(pair + i), slots_[pair + i]);
        }
        if (pair > 0) finish_copies();
        __syncthreads();
        exchange(extent, next, pair);
      }
      extent = next;
    } while (extent.count > 0);
    finish_copies();
    walk.end(state_);
  }

 private:
  WKVLAB_DEVICE bool has_wide_y() const { return traffic_.op.y.dtype == DType::float32; }

  /// Returns the next extent, whose mask is read while the last two chunks arrive.
  WKVLAB_DEVICE Extent prepare(const Extent& extent) {
    const Sweep& sweep = traffic_.sweep;
    const auto& walk = traffic_.walk;
    Extent next;
    WKVLAB_NO_UNROLL
    for (int pair = 0; pair < kSegmentChunks; pair += 2) {
      if (extent.has(pair)) {
        work_.decay_keys(pair);
      }
      if (pair == 0) {
        next = traffic_.extent_from(extent.first_chunk + kSegmentChunks);
        finish_copies();
      }
      __syncthreads();
    }
    if (extent.count == 0) return next;
    if (sweep.trail.states != nullptr) {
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

  /// Stores two chunks' outputs, and starts to fetch the chunks that take their slots.
  WKVLAB_DEVICE void exchange(const Extent& extent, const Extent& next, int pair) const {
    const auto traffic = traffic_.anew();
    const int column = traffic.walk.first_column;
    if (traffic.sweep.has_outputs && !has_wide_y()) {
      WKVLAB_UNROLL
      for (int c = pair; c != pair + 2; ++c)
        traffic.flush_values(slots_[c].values, traffic.op.y, extent.steps(c), column);
    }
    WKVLAB_UNROLL
    for (int c = pair; c != pair + 2; ++c) {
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
