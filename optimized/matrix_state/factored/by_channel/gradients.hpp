// The key gradients with a decay for each channel: ../segment.hpp's equations, 32 channels at a
// time.
//
//   1. Each wave finds the gradients of its chunk's scores against each chunk of the segment.
//
// Then, for each band, while the next one's keys and states are on their way to shared memory:
//
//   2. It decays its chunk's keys, as the sweep does, for the other waves to read.
//   3. It starts from the states' terms, and adds those of the other chunks from the farthest to
//      the nearest, with each one's whole decay in between (Horner's rule).
//   4. It adds what passes within its own chunk (own_chunk.hpp).
#pragma once

#include "optimized/matrix_state/factored/by_channel/own_chunk.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// Heads are padded with zeros to N × N.
template <class Algebra, int N>
class GradientsByChannel {
  static constexpr int kCount = kReaders<Algebra>;
  static constexpr int kOthers = kSegmentChunks - 1;
  using Sums = BandGradients<kCount>;

  /// What one wave knows of the paths that span whole chunks, for each channel of a band.
  struct Spanning {
    Steps of_states[2];                ///< Its part of Σ S ⊙ dS, in the tiles' order.
    float to_readers[kOthers][kBand];  ///< From before each earlier chunk, through it, to its own.
    float to_end[kBand];               ///< From its own writers to the segment's end.
  };

  struct SharedChunk {
    Rows<N> written, d_reads[kCount];
    IncomingBand incoming;
    Factors factors;
    Steps whole_decay[2][2];  ///< Of even and of odd bands.
    Spanning spanning;
    Steps spans_own[2];
  };

 public:
  static constexpr int kFewestBlocks = N == 64 && kCount == 1 ? 3 : 2;

  struct Shared {
    SharedChunk chunks[kSegmentChunks];
    Rows<kBand> readers[kOthers][kCount];  ///< Of all chunks but the first.
    Rows<kBand> writers[kOthers];          ///< Of all but the last.
    union {
      StateBands<N> states;
      Rows<N> spare[kSegmentChunks];  ///< After the last band.
    };
  };

  WKVLAB_DEVICE explicit GradientsByChannel(const SegmentPlace<N>& place)
      : place_(place),
        pass_(place.pass),
        keys_(pass_.keys),
        shared_(block_shared<Shared>()),
        own_(shared_.chunks[wave_]) {}

  WKVLAB_DEVICE void run(const Head& head) {
    const Chunk chunk = place_.of_keys.at_head(head.h);
    if (place_.member > 0) __syncthreads();
    const StepLoads loads = StepLoads::start(keys_, chunk);
    const Norms norms = place_.norms(head);
    place_.start_values(head, own_.written, own_.d_reads);
    own_.incoming.start(keys_, chunk, place_.of_keys, 0);
    own_.factors.template find<Algebra>(keys_, loads, norms);
    finish_copies();
    shared_.states.start(place_, head, 0);
    __syncthreads();

    const OwnChunk<kCount> own_chunk = find_weights();
    PerStep along_writer{};
    WKVLAB_NO_UNROLL
    for (int first = 0; first < keys_.heads.K; first += kBand) {
      const int parity = first / kBand % 2;
      const BandDecays decays(keys_, chunk, first, own_.incoming.w(keys_));
      decay_keys(decays, parity);
      finish_copies();
      __syncthreads();

      put_state_paths();
      Sums d = state_terms();
      add_other_chunks(d, parity);
      __syncthreads();

      const Band given[2] = {own_.incoming.key(kQ), own_.incoming.key(kA)};
      if (first + kBand < keys_.heads.K) {
        own_.incoming.start(keys_, chunk, place_.of_keys, first + kBand);
        shared_.states.start(place_, head, first + kBand);
      } else if (corrects_for_norms()) {
        start_loading(own_.written, place_.of_keys, of_bfloat16(keys_.q));
        start_loading(own_.d_reads[0], place_.of_keys, of_bfloat16(keys_.k));
      }
      Band d_log = paths_over_own_chunk(parity);
      own_chunk.finish(given, decays, d, d_log);
      chunk.store(pass_.dw, first, through_decay(keys_, chunk, first, d_log));

      Band dk = d.of_writer * own_.factors.of_writer.by_row();
      if constexpr (Algebra::kHasRankOne) {
        dk = dk + d.of_readers[kA];
        add_products(along_writer, given[kA], d.of_writer);
        add_products(along_[kQ], given[kQ], d.of_readers[kQ]);
        add_products(along_[kA], given[kA], dk);
      }
      store(kQ, first, d.of_readers[kQ], pass_.dq);
      store(kA, first, dk, pass_.dk);
      finish_copies();
    }
    if constexpr (Algebra::kHasRankOne) {
      chunk.store_steps(pass_.d_beta,
                        across_row(along_writer) * own_.factors.inverse_norms[kA].by_row());
      if (corrects_for_norms()) correct_for_norms();
    }
  }

 private:
  /// Step 2.
  WKVLAB_DEVICE void decay_keys(const BandDecays& decays, int parity) const {
    const Band given[2] = {own_.incoming.key(kQ), own_.incoming.key(kA)};
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Tile from_start = decays.from_start(half);
      put_whole_decay(own_.whole_decay[parity][half], from_start);
      WKVLAB_UNROLL
      for (int n = 0; n < kCount && wave_ > 0; ++n) {
        shared_.readers[wave_ - 1][n].put(
            half, round_to<Bfloat16>((given[n].half[half] * from_start).at));
      }
      if (wave_ < kOthers) {
        shared_.writers[wave_].put(
            half, round_to<Bfloat16>((given[kA].half[half] * decays.to_end(half)).at));
      }
    }
  }

  /// Step 1. The rows of each tile are the wave's own steps.
  WKVLAB_DEVICE OwnChunk<kCount> find_weights() {
    WKVLAB_UNROLL
    for (int i = 0; i < kOthers; ++i) {
      const bool is_earlier = i < wave_;
      SharedChunk& other = shared_.chunks[is_earlier ? i : i + 1];
      Tile d_scores[kCount] = {};
      if (is_earlier) {
        add_row_products(d_scores, own_.d_reads, other.written);
      } else {
        add_row_products(d_scores, own_.written, other.d_reads);
      }
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n) {
        const Tile weights = is_earlier ? d_scores[n] * own_.factors.of_reader[n].by_row() *
                                              other.factors.of_writer.by_column()
                                        : d_scores[n] * other.factors.of_reader[n].by_column();
        weights_[i][n] = round_to<Bfloat16>(weights.at);
      }
    }
    Tile d_scores[kCount] = {};
    add_row_products(d_scores, own_.d_reads, own_.written);
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n) d_scores[n] = d_scores[n] * own_.factors.of_reader[n].by_row();
    return {d_scores, own_.factors.of_writer.by_row()};
  }

  WKVLAB_DEVICE void put_state_paths() const {
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      Tile sums{};
      shared_.states.add_whole_paths(sums, half, wave_);
      own_.spanning.of_states[half].put_diagonal(sums);
    }
  }

  WKVLAB_DEVICE Sums state_terms() const {
    Sums d = shared_.states.times(own_.d_reads, own_.written);
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n)
      d.of_readers[n] = d.of_readers[n] * own_.factors.of_reader[n].by_row();
    return d;
  }

  WKVLAB_DEVICE Band whole_decay(int chunk, int parity) const {
    const Steps* decay = shared_.chunks[chunk].whole_decay[parity];
    return {decay[0].by_column(), decay[1].by_column()};
  }

  /// Step 3.
  WKVLAB_DEVICE void add_other_chunks(Sums& d, int parity) const {
    Spanning& spanning = own_.spanning;
    WKVLAB_UNROLL
    for (int i = 0; i < kOthers; ++i) {
      if (i >= wave_) break;
      const Band decay = whole_decay(i, parity);
      Band paths{};
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n) {
        d.of_readers[n] = d.of_readers[n] * decay;
        paths = paths + d.of_readers[n] * tiles_of(shared_.readers[wave_ - 1][n]);
        add_to(d.of_readers[n], weights_[i][n], shared_.writers[i]);
      }
      with_column_sums(paths,
                       [&](int channel, float sum) { spanning.to_readers[i][channel] = sum; });
    }
    if (wave_ == kOthers) return;
    with_column_sums(
        d.of_writer * own_.factors.of_writer.by_row() * tiles_of(shared_.writers[wave_]),
        [&](int channel, float sum) { spanning.to_end[channel] = sum; });
    WKVLAB_UNROLL
    for (int i = kOthers - 1; i >= 0; --i) {
      if (i < wave_) break;
      d.of_writer = d.of_writer * whole_decay(i + 1, parity);
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n) add_to(d.of_writer, weights_[i][n], shared_.readers[i][n]);
    }
  }

  /// The paths that start before the wave's chunk and end after it, in every row. Each lane adds up
  /// one channel's, from the chunks in order.
  WKVLAB_DEVICE Band paths_over_own_chunk(int parity) const {
    const int half = pinned_lane() / kTile % 2;
    const int column = pinned_lane() % kTile;
    const int channel = band::channel(half, column);
    const auto spanning = [&](int i) -> const Spanning& { return shared_.chunks[i].spanning; };
    float to_end = 0;
    WKVLAB_UNROLL
    for (int i = 0; i < kSegmentChunks; ++i) to_end += spanning(i).of_states[half].at[column];
    float to_readers = 0;
    float since_own = 1;
    WKVLAB_UNROLL
    for (int i = 0; i < kSegmentChunks; ++i) {
      const float decay = shared_.chunks[i].whole_decay[parity][half].at[column];
      to_end *= decay;
      if (i < wave_) to_end += spanning(i).to_end[channel];
      if (i <= wave_) continue;
      to_readers += since_own * spanning(i).to_readers[wave_][channel];
      since_own *= decay;
    }
    if (lane_index() < kBand) own_.spans_own[half].at[column] = to_end + to_readers;
    sync_wave();
    return {own_.spans_own[0].by_column(), own_.spans_own[1].by_column()};
  }

  WKVLAB_DEVICE void store(Reader key, int first, Band d, const Array& result) const {
    if (place_.add_to_group(key, first / kTile, d.half))
      place_.of_keys.store(of_bfloat16(result), first, d);
  }

  WKVLAB_DEVICE bool corrects_for_norms() const {
    return Algebra::kHasRankOne && keys_.normalize && place_.is_last_member();
  }

  /// The gradient of a norm needs the whole row's, so the wave now corrects what it has stored. Its
  /// values have been used, and q and k have taken their place.
  WKVLAB_DEVICE void correct_for_norms() const {
    const Chunk& chunk = place_.of_keys;
    Rows<N>& dq = own_.d_reads[kCount - 1];
    Rows<N>& dk = shared_.spare[wave_];
    sync_wave();
    start_loading(dq, chunk, of_bfloat16(pass_.dq));
    start_loading(dk, chunk, of_bfloat16(pass_.dk));
    const auto correct = [&](Reader key, Rows<N>& x, Rows<N>& d, const Array& result) {
      const PerStep inverse = own_.factors.inverse_norms[key].by_row();
      const PerStep share = across_row(along_[key]) * inverse * inverse;
      finish_copies();
      sync_wave();
      WKVLAB_NO_UNROLL
      for (int first = 0; first < keys_.heads.K; first += kBand)
        chunk.store(of_bfloat16(result), first, band_of(d, first) - band_of(x, first) * share);
    };
    correct(kQ, own_.written, dq, pass_.dq);
    correct(kA, own_.d_reads[0], dk, pass_.dk);
  }

  const SegmentPlace<N>& place_;
  const KeyGradients& pass_;
  const Keys& keys_;
  const int wave_ = place_.wave;
  Shared& shared_;
  SharedChunk& own_;
  /// Against each other chunk in order: the readers' for an earlier one, the writer's for a later.
  RoundedTile<Bfloat16> weights_[kOthers][kCount] = {};
  PerStep along_[2] = {};  ///< This lane's part of q · dq and of k · dk, over the whole group.
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
