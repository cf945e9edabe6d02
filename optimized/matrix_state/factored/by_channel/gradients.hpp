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
#include "optimized/matrix_state/factored/segment.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// Heads are padded with zeros to N × N.
template <class Algebra, int N>
class GradientsByChannel {
  static constexpr int kTiles = N / kTile;
  static constexpr int kCount = kReaders<Algebra>;
  static constexpr int kOthers = kSegmentChunks - 1;
  using States = typename SegmentPlace<N>::States;
  using Sums = BandGradients<kCount>;

  /// What one wave knows of the paths that span whole chunks, for each channel of a band.
  struct Spanning {
    Steps of_states[2];                ///< Its part of Σ S ⊙ dS, in the tiles' order.
    float to_readers[kOthers][kBand];  ///< From before each earlier chunk, through it, to its own.
    float to_end[kBand];               ///< From its own writers to the segment's end.
  };

  /// A band's rows of S or dS, as the checkpoints hold them.
  struct BandOfState {
    alignas(16) RoundedTile<Bfloat16> tiles[kTiles][2][kWaveSize];

    WKVLAB_DEVICE Operand<Bfloat16> tile(int value_tile, int half) const {
      return to_operand<Bfloat16>(for_right_side(tiles[value_tile][half][pinned_lane()]));
    }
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
    BandOfState at_start, gradient_at_end;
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
    const States states = place_.states(head);
    const StepLoads loads = StepLoads::start(keys_, head, chunk);
    const Norms norms = place_.norms(head);
    place_.start_values(head, own_.written, own_.d_reads);
    own_.incoming.start(keys_, chunk, place_.of_keys, 0);
    prefetch_keys<N>(keys_, chunk, place_.of_keys);
    own_.factors.template find<Algebra>(keys_, loads, norms);
    finish_copies();
    start_states(states, 0);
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
        start_states(states, first + kBand);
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
      if (keys_.normalize && place_.is_last_member()) correct_for_norms();
    }
  }

 private:
  /// By the whole block. Columns past V are zeros.
  WKVLAB_DEVICE void start_states(const States& states, int first) const {
    constexpr int kTileBytes = 2 * kTile * kTile;
    constexpr int kBytesAtOnce = kSegmentChunks * kWaveSize * Array::kPackBytes;
    const auto start = [&](BandOfState& to, const RoundedTile<Bfloat16>* state) {
      const int own = pinned_thread() * Array::kPackBytes;
      const int own_tile = own / (2 * kTileBytes);
      const char* from =
          reinterpret_cast<const char*>(state - pinned_lane()) +
          ((own_tile * kTiles + first / kTile) * kTileBytes + own % (2 * kTileBytes));
      WKVLAB_UNROLL
      for (int byte = 0; byte < static_cast<int>(sizeof(to)); byte += kBytesAtOnce) {
        const int tile = byte / (2 * kTileBytes);
        start_copy(reinterpret_cast<char*>(&to) + own + byte,
                   from + Index{tile} * kTiles * kTileBytes,
                   own_tile + tile < place_.value_tiles());
      }
    };
    start(shared_.at_start, states.at_start);
    start(shared_.gradient_at_end, states.gradient_at_end);
  }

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

  /// The waves share out the columns.
  WKVLAB_DEVICE void put_state_paths() const {
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      Tile sums{};
      WKVLAB_UNROLL
      for (int i = 0; i < kTiles; i += kSegmentChunks) {
        multiply_add(sums, shared_.at_start.tile(i + wave_, half),
                     shared_.gradient_at_end.tile(i + wave_, half));
      }
      own_.spanning.of_states[half].put_diagonal(sums);
    }
  }

  WKVLAB_DEVICE Sums state_terms() const {
    Sums d;
    WKVLAB_UNROLL_UNLESS_AMD_AND(true)
    for (int j = 0; j < kTiles; ++j) {
      const Operand<Bfloat16> S[2] = {shared_.at_start.tile(j, 0), shared_.at_start.tile(j, 1)};
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n)
        add_to(d.of_readers[n], own_.d_reads[n].template tile<Side::left>(j), S);
      add_to(d.of_writer, own_.written.template tile<Side::left>(j),
             {shared_.gradient_at_end.tile(j, 0), shared_.gradient_at_end.tile(j, 1)});
    }
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n)
      d.of_readers[n] = d.of_readers[n] * own_.factors.of_reader[n].by_row();
    return d;
  }

  static WKVLAB_DEVICE void add_to(Band& sums, const Operand<Bfloat16>& rows,
                                   const Operand<Bfloat16> (&by_channel)[2]) {
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) multiply_add(sums.half[half], rows, by_channel[half]);
  }

  static WKVLAB_DEVICE void add_to(Band& sums, const RoundedTile<Bfloat16>& weights,
                                   Rows<kBand>& keys) {
    add_to(sums, to_operand<Bfloat16>(weights),
           {keys.template transposed_tile<Side::right>(0),
            keys.template transposed_tile<Side::right>(1)});
  }

  static WKVLAB_DEVICE Band tiles_of(Rows<kBand>& keys) {
    return {as_sums(keys.template tile<Side::left>(0)), as_sums(keys.template tile<Side::left>(1))};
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

  /// The gradient of a norm needs the whole row's, so the wave now corrects what it has stored. Its
  /// values have been used, and these rows take their place.
  WKVLAB_DEVICE void correct_for_norms() const {
    const Chunk& chunk = place_.of_keys;
    Rows<N>& x = own_.written;
    Rows<N>& d = own_.d_reads[0];
    WKVLAB_NO_UNROLL
    for (int key = 0; key < 2; ++key) {
      const Array result = of_bfloat16(key == kQ ? pass_.dq : pass_.dk);
      sync_wave();
      start_loading(x, chunk, of_bfloat16(key == kQ ? keys_.q : keys_.k));
      start_loading(d, chunk, result);
      const PerStep inverse = own_.factors.inverse_norms[key].by_row();
      const PerStep along = key == kQ ? across_row(along_[kQ]) : across_row(along_[kA]);
      const PerStep share = along * inverse * inverse;
      finish_copies();
      sync_wave();
      WKVLAB_NO_UNROLL
      for (int first = 0; first < keys_.heads.K; first += kBand)
        chunk.store(result, first, band_of(d, first) - band_of(x, first) * share);
    }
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
