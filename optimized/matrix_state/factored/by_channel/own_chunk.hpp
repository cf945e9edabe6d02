// The last stage of the key gradients with a decay for each channel, for one tile of a wave's own
// chunk: by_channel/chunk.hpp, differentiated. A decayed key is x ⊙ exp(a sum of log λ), so it
// passes its gradient to x, and the product of itself and its gradient to each log λ in that sum.
#pragma once

#include "optimized/matrix_state/factored/by_channel/decays.hpp"
#include "optimized/matrix_state/factored/state_bands.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

template <int kCount>
class OwnChunk {
 public:
  /// From the gradients of the chunk's scores, each times its reader's factor.
  WKVLAB_DEVICE OwnChunk(const Tile (&d_scores)[kCount], const PerStep& writer)
      : own_step_(row_sums(only_where(d_scores[kQ], [](int t, int s) { return s == t; }))),
        writer_(writer) {
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      earlier_[n] =
          round_to<Bfloat16>(only_where(d_scores[n], [](int t, int s) { return s < t; }).at);
    }
  }

  /// `d` comes in as the gradients of the decayed keys through all that lies outside the chunk, and
  /// `d_log` as the paths that span it whole. Both leave complete.
  WKVLAB_DEVICE void finish(const Band (&given)[2], const BandDecays& decays,
                            BandGradients<kCount>& d, Band& d_log) const {
    const bool are_mild = decays.are_mild();
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      Tile& db = d.of_writer.half[half];
      Tile& sum = d_log.half[half];
      const Tile& k = given[kA].half[half];
      db = db * decays.to_end(half);
      add_where<Bfloat16>(sum, db * k * writer_, [](int j, int s) { return s < j; });
      const Tile from_start = decays.from_start(half);
      Tile ending{};
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n) {
        Tile& dx = d.of_readers[n].half[half];
        dx = dx * from_start;
        ending = ending + dx * given[n].half[half];
      }
      // The pairs that span step j are those whose reader is at j or later, less those whose
      // writer is too. Both sums multiply the same rounded numbers, so what is in both cancels.
      if (are_mild) {
        const Paths paths = add_pairs(half, given, from_start, decays.back_to_start(half), d,
                                      [](const auto& all) { return all; });
        ending = ending + (paths.by_reader - paths.by_writer);
      }
      add_where<float>(sum, ending, [](int j, int t) { return t >= j; });
      d.of_readers[kQ].half[half] = d.of_readers[kQ].half[half] + k * (own_step_ * writer_);
      db = db + given[kQ].half[half] * own_step_;
      pin_order();
    }
    WKVLAB_NO_UNROLL
    for (Level level{1}; !are_mild && level.h < kTile; level.h *= 2) {
      const auto meeting = ones_where([&](int t, int s) { return level.meets(t, s); });
      WKVLAB_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Tile factors = decays.to_anchor(half, level);
        const Paths paths = add_pairs(half, given, factors, factors, d, [&](const auto& all) {
          return only_where<Bfloat16>(all, meeting);
        });
        add_where<Bfloat16>(d_log.half[half], paths.by_reader + paths.by_writer,
                            [&](int j, int t) { return level.spans(t, j); });
        pin_order();
      }
    }
  }

 private:
  /// The paths between steps of the chunk, summed by where they end and by where they start.
  struct Paths {
    Tile by_reader, by_writer;
  };

  /// Adds to each row j the rows t of x for which holds(j, t), in precision T.
  template <class T>
  static WKVLAB_DEVICE void add_where(Tile& sum, const Tile& x, auto holds) {
    exact_multiply_add<T>(sum, ones_where(holds), transposed<T>(round_to<T>(x.at)));
  }

  /// Adds the gradients through the pairs of steps that `only` picks, given each side's decays.
  WKVLAB_DEVICE Paths add_pairs(int half, const Band (&given)[2], const Tile& of_readers,
                                const Tile& of_writer, BandGradients<kCount>& d, auto only) const {
    const auto b = round_to<Bfloat16>((given[kA].half[half] * writer_ * of_writer).at);
    const auto b_by_channel = transposed<Bfloat16>(b);
    Tile by_reader{};
    Tile db{};
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const auto x = round_to<Bfloat16>((given[n].half[half] * of_readers).at);
      Tile dx{};
      multiply_add(dx, only(to_operand<Bfloat16>(earlier_[n])), b_by_channel);
      multiply_add(db, only(transposed<Bfloat16>(earlier_[n])), transposed<Bfloat16>(x));
      by_reader = by_reader + dx * to_tile<Bfloat16>(x);
      d.of_readers[n].half[half] = d.of_readers[n].half[half] + dx * of_readers;
    }
    d.of_writer.half[half] = d.of_writer.half[half] + db * of_writer;
    return {by_reader, db * to_tile<Bfloat16>(b)};
  }

  RoundedTile<Bfloat16> earlier_[kCount];  ///< Where the writer's step is before the reader's.
  PerStep own_step_;                       ///< Of q against the writer of its own step.
  PerStep writer_;                         ///< The factor that makes b of k.
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
