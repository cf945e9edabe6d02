// The sweep in two teams of waves. Decaying a chunk's keys does not depend on the state, so one
// team does that for the next chunk while the other carries the state through this one. Between
// barriers, for chunk i:
//
//   the keys' team                              the state's team
//   hands over chunk i, reads chunk i + 1       scores chunk i
//   inverts the scores of a against b           reads the state
//   copies, decays chunk i + 1                  updates the state, writes the outputs
//
// Without the rank-one term, the last two lines are one.
#pragma once

#include "optimized/gpu/bounds.hpp"
#include "optimized/matrix_state/chunked/staged/anchors.hpp"
#include "optimized/matrix_state/chunked/sweep/walk.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::staged {

/// Heads are padded with zeros to K, and cut into slices of K columns. A wave of the keys' team has
/// a band of channels, and one of the state's a band of columns.
template <class Algebra, int K>
class PairedSweep {
  static constexpr int kTeam = K / kBand;
  using Anchors = TreeOfAnchors<Algebra, K>;

 public:
  struct Shared {
    KeyStage<Algebra, K> stage;
    Anchors anchors;
    alignas(128) SharedTiles<T, kBand> values[kTeam], outputs[kTeam];
  };

  WKVLAB_DEVICE PairedSweep(const Sweep& sweep, const PlainArrays<Algebra>& op, Shared& shared)
      : sweep_(sweep), heads_(sweep.heads), op_(op), shared_(shared), walk_(sweep) {}

  WKVLAB_DEVICE void run() {
    if (walk_.is_idle()) return;
    // Each team has a loop of its own, so that neither keeps the other's registers.
    if (walk_.wave >= kTeam) {
      decay_keys();
    } else {
      carry_state();
    }
  }

 private:
  /// The algebra goes on from reading the state once the inverse is ready.
  struct State : WaveState<T, K, 2> {
    WKVLAB_DEVICE auto read(const auto& chunk, auto... keys) const {
      const auto seen = WaveState<T, K, 2>::read(chunk, keys...);
      if (Algebra::kRankOne) sync_teams();
      return seen;
    }
  };

  /// What ChunkScores takes for a Prepared.
  struct Tables {
    ChannelRows<K>* keys;
    const float* decay;
    SharedTiles<T, kTile>* scores;
    decltype(ScoreTables<Algebra>::inverse)& inverse;
  };

  WKVLAB_DEVICE Chunk<T> nth_chunk(int turn) const { return walk_.chunk(walk_.first_chunk(turn)); }

  /// With the rank-one term, the state must be read in order to update it.
  WKVLAB_DEVICE bool is_read() const { return Algebra::kRankOne || sweep_.has_outputs; }

  WKVLAB_DEVICE ValueTable<T, kBand> table(SharedTiles<T, kBand>* bands, const Chunk<T>& chunk,
                                           int wave) const {
    return {bands[wave], chunk, walk_.first_column + wave * kBand, static_cast<int>(heads_.V)};
  }

  /// It is one chunk ahead, so it goes round once more.
  WKVLAB_DEVICE void decay_keys() {
    const int wave = walk_.wave - kTeam;
    const int row = thread_index() & (K - 1);
    const int channel = channel_of_row(row);
    const float bonus = Algebra::kBonus ? op_.bonus(walk_.head, channel) : 0;
    const float w_offset = Algebra::kRankOne ? op_.element(op_.w_offset, walk_.head, channel) : 0;
    Chunk<T> chunk = nth_chunk(0);
    shared_.stage.start_fetch(op_, chunk, 0, row);
    shared_.anchors.clear(row, K);
    float span_decay = 1;
    finish_copies();
    sync_teams();
    WKVLAB_NO_UNROLL
    for (int turn = 0; turn <= walk_.chunks; ++turn) {
      Channel<Algebra> x;
      x.read(shared_.stage, op_.decay, channel);
      const Chunk<T> next = nth_chunk(turn + 1);
      if (Algebra::kRankOne) sync_teams();
      // The waves swap jobs each time, which evens out the load on their schedulers.
      if (turn > 0 && is_read()) shared_.anchors.finish((wave + turn) & (kTeam - 1));
      sync_teams();

      shared_.stage.start_fetch(op_, next, 0, row);
      fetch_values(table(shared_.values, chunk, wave), sweep_.reversed ? op_.y : op_.v);
      if (Algebra::kRankOne && op_.w_offset)
        update(x.decay, [&](float w, int) { return w + w_offset; });
      to_decay(heads_.decay, chunk, x.decay);
      span_decay *= shared_.anchors.put(x, row, heads_.scale, bonus, is_read());
      finish_copies();
      sync_teams();

      shared_.anchors.hand_over(x, row);
      chunk = next;
    }
    if (!Algebra::kRankOne && sweep_.span_decays != nullptr && walk_.first_column == 0 &&
        channel < heads_.K)
      sweep_.span_decays[(walk_.row * heads_.H + walk_.head) * heads_.K + channel] = span_decay;
  }

  WKVLAB_DEVICE void carry_state() {
    State state;
    walk_.begin(state);
    for (int barrier = 0; barrier < (Algebra::kRankOne ? 4 : 3); ++barrier)
      sync_teams();  // until chunk 0 is ready
    if (sweep_.reversed) {
      carry<true>(state);
    } else {
      carry<false>(state);
    }
    walk_.end(state);
  }

  template <bool kReversed>
  WKVLAB_DEVICE void carry(State& state) {
    const int first_tile = walk_.wave_column() / kTile;
    Feedback<T> feedback = walk_.feedback(walk_.first_chunk(0));
    const int stride = (kReversed ? -1 : 1) * static_cast<int>(heads_.H) * feedback.count;
    if (sweep_.trail.feedback == nullptr) feedback.count = 0;
    Anchors& anchors = shared_.anchors;
    WKVLAB_NO_UNROLL
    for (int turn = 0; turn < walk_.chunks; ++turn, feedback.offset += stride) {
      if (is_read()) anchors.score(walk_.wave);
      Values<T, 2> values;
      WKVLAB_UNROLL
      for (int slab = 0; slab < 2; ++slab)
        values.at[slab] = shared_.values[walk_.wave].template transposed_tile<Side::left>(slab);
      sync_teams();

      const int i = kReversed ? walk_.chunks - 1 - turn : turn;
      const bool enters_segment = turn == 0 || (i + (kReversed ? 1 : 0)) % kSegmentChunks == 0;
      if (enters_segment && sweep_.trail.states != nullptr)
        state.keep(walk_.checkpoint(sweep_.trail, i), first_tile, 2 * heads_.value_bands());
      const auto keep = [&](int slab, const RoundedTile<T>& z) {
        feedback.put(first_tile / 2 * 2 + slab, z);
      };
      Tables tables{anchors.decayed.keys, anchors.decayed.decay, anchors.scores, anchors.inverse};
      const ChunkScores<Algebra, T, Tables, decltype(keep)> scores{tables, keep};
      Sums<2> outputs;
      if constexpr (kReversed) {
        outputs = Algebra::backward(scores, state, values);
      } else {
        outputs = Algebra::forward(scores, state, values);
      }
      if (sweep_.has_outputs) store(walk_.chunk(i), outputs, kReversed ? op_.dv : op_.y, kReversed);
      sync_teams();
    }
  }

  WKVLAB_DEVICE void store(const Chunk<T>& chunk, const Sums<2>& outputs, const Array& to,
                           bool is_narrow) const {
    if (!is_narrow && to.dtype == DType::float32)
      return store_unrounded(chunk, outputs, to, walk_.wave_column());
    WKVLAB_UNROLL
    for (int slab = 0; slab < 2; ++slab)
      shared_.outputs[walk_.wave].template put<true>(slab, round_to<T>(outputs.at[slab].at));
    sync_wave();
    table(shared_.outputs, chunk, walk_.wave).copy_to_packed(to);
  }

  const Sweep& sweep_;
  const Heads& heads_;
  const PlainArrays<Algebra>& op_;
  Shared& shared_;
  const Walk<T, K, 1, 2> walk_;
};

template <class Algebra, int K, bool kReversed>
__global__ void WKVLAB_LAUNCH_BOUNDS(2 * K, K == 64 ? 4 : 1)
    paired_sweep(Sweep sweep, WKVLAB_BY_VALUE const PlainArrays<Algebra> op) {
  using Block = PairedSweep<Algebra, K>;
  sweep.reversed = kReversed;  // as a constant
  if constexpr (arch::kHasMatrixCores)
    Block(sweep, op, block_shared<typename Block::Shared>()).run();
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::staged
