// The order in which the LSTM's "cpu" kernel takes the steps of a batch, and how threads share
// them.
#pragma once

#include <functional>

#include "optimized/runtime/context.hpp"
#include "optimized/simd/blocks.hpp"

namespace wkvlab::simd {

/// Steps that are taken together: their products with the inputs are one large matrix product.
struct Stretch {
  Columns times, positions;
  bool ascends;

  Index time(Index nth) const { return times.first + (ascends ? nth : times.count - 1 - nth); }
};

/// Batch rows are ranked from the longest down, so those that have a step t are the first few. A
/// position numbers a step of a row: by time, then by rank. Steps past a row's length have none.
class Schedule {
 public:
  Schedule(const Call& call, Context& context);

  Index steps() const { return steps_; }
  Index most_positions_in_stretch() const { return stretch_ * call_.sizes.B; }
  Index batch_row(Index rank) const { return order_[rank]; }
  Index length(Index rank) const;
  Index position(Index t, Index rank) const { return starts_[t] + rank; }

  /// Those of these ranks that have a step t.
  Columns active(Index t, Columns ranks) const;

  /// Some channels of one position, in an array [B,T,C].
  Block at(const View& view, Index position, Columns channels) const;
  Block at(const View& view, Index t, Index rank, Columns channels) const;

  /// Writes zeros to the steps of a result [B,T,C] that have no position.
  void clear_padding(const View& view) const;

  void for_each_stretch(bool ascends, const std::function<void(const Stretch&)>& visit) const;

  /// For each `nth` below `count`, covers the stretch's ranks and the padded units with calls of
  /// step(nth, ranks, units). A call sees all that those before its `nth` did for its ranks.
  using Step = std::function<void(Index nth, Columns ranks, Columns units)>;
  void recur(const Stretch& stretch, Index count, const Step& step) const;

 private:
  const Call& call_;
  Index stretch_;
  Index *order_, *starts_, *times_;
  Index steps_ = 0;
};

}  // namespace wkvlab::simd
