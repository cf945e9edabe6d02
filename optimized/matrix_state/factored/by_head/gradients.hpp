// The key gradients with one decay for each head: ../segment.hpp's equations, a whole row at a
// time.
#pragma once

#include "optimized/matrix_state/factored/by_head/decays.hpp"
#include "optimized/matrix_state/factored/segment.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// Heads are padded with zeros to N × N.
template <class Algebra, int N>
class GradientsByHead {
  static constexpr int kTiles = N / kTile;
  static constexpr int kCount = kReaders<Algebra>;

  /// A gradient at the wave's 16 steps.
  struct KeyRows {
    Tile at[kTiles];
  };

  struct SharedChunk {
    Rows<N> keys[2];  ///< q and k, which is also the direction of a.
    Rows<N> written, d_reads[kCount];
    Rows<kBand> leaving;
    Factors factors;
    HeadDecay log;
    /// The paths that end at each step less those that start there, but for the ones that go on to
    /// the segment's end; and those.
    Steps ending, outlasting;
    float whole_paths;  ///< A part of those from the segment's start to its end.
  };

 public:
  static constexpr int kFewestBlocks = N == 64 ? 3 : 2;

  struct Shared {
    SharedChunk chunks[kSegmentChunks];
  };

  WKVLAB_DEVICE explicit GradientsByHead(const SegmentPlace<N>& place)
      : place_(place),
        pass_(place.pass),
        chunks_(block_shared<Shared>().chunks),
        own_(chunks_[wave_]) {
    start_loading(own_.keys[kQ], place.of_keys, of_bfloat16(pass_.keys.q));
    start_loading(own_.keys[kA], place.of_keys, of_bfloat16(pass_.keys.k));
  }

  WKVLAB_DEVICE void run(const Head& head) {
    const Chunk chunk = place_.of_keys.at_head(head.h);
    place_.start_values(head, own_.written, own_.d_reads);
    const auto [S, dS] = place_.states(head);
    place_.prefetch(S);
    place_.prefetch(dS);
    const StepLoads loads = StepLoads::start(pass_.keys, head, chunk);
    const Norms norms = place_.norms(head);
    finish_copies();
    sync_wave();
    const float own_log = own_.log.find(pass_.keys, chunk, loads);
    own_.factors.template find<Algebra>(pass_.keys, loads, norms);
    __syncthreads();

    const float whole_log = log_before(kSegmentChunks);
    const PerStep log = own_.log.by_row() + log_before(wave_);
    PerStep ending{};
    KeyRows dk{};
    PerStep along_k{};
    differentiate_readers(S, log, ending, dk, along_k);
    if (pass_.dw) put_whole_paths(S, dS, whole_log);
    differentiate_writer(chunk, dS, log, whole_log, ending, dk, along_k);
    finish(kA, dk, along_k, pass_.dk);
    own_.ending.put(ending);
    __syncthreads();
    if (pass_.dw) store_dw(chunk, pass_.keys.w_by_head.finish_load(loads.w), own_log);
  }

 private:
  /// log₂ of the decay from the segment's start to that of a chunk.
  WKVLAB_DEVICE float log_before(int chunk) const {
    float sum = 0;
    WKVLAB_UNROLL
    for (int i = 0; i < kSegmentChunks; ++i) sum += i < chunk ? chunks_[i].log.whole() : 0;
    return sum;
  }

  /// Adds to each of `sums` the state times its values.
  template <int kSums>
  WKVLAB_DEVICE void add_state_products(KeyRows (&sums)[kSums], const RoundedTile<Bfloat16>* state,
                                        Rows<N>* values) const {
    // The waves start at different tiles, so that each finds most of its loads in the cache.
    int j = wave_ * place_.value_tiles() / kSegmentChunks;
    RoundedTile<Bfloat16> coming[kTiles];
    WKVLAB_UNROLL
    for (int c = 0; c < kTiles; ++c) coming[c] = state[(j * kTiles + c) * kWaveSize];  // NOLINT
    WKVLAB_NO_UNROLL
    for (int left = place_.value_tiles(); left > 0; --left) {
      Operand<Bfloat16> rows[kSums];
      WKVLAB_UNROLL
      for (int n = 0; n < kSums; ++n) rows[n] = values[n].template tile<Side::left>(j);
      j = j + 1 < place_.value_tiles() ? j + 1 : 0;
      WKVLAB_UNROLL
      for (int c = 0; c < kTiles; ++c) {
        const auto tile = to_operand<Bfloat16>(for_right_side(coming[c]));
        if (left > 1) coming[c] = state[(j * kTiles + c) * kWaveSize];  // NOLINT(*-widening-*)
        WKVLAB_UNROLL
        for (int n = 0; n < kSums; ++n) multiply_add(sums[n].at[c], rows[n], tile);
      }
    }
  }

  /// Scales each row, and returns its product with that row of the keys.
  static WKVLAB_DEVICE PerStep scale_and_dot(KeyRows& d, const PerStep& factor, Rows<N>& keys) {
    Tile dots{};
    WKVLAB_UNROLL
    for (int c = 0; c < kTiles; ++c) {
      d.at[c] = d.at[c] * factor;
      dots = dots + d.at[c] * as_sums(keys.template tile<Side::left>(c));
    }
    return row_sums(dots);
  }

  /// Stores dq, and starts dk with the part that comes through a. `along_k` follows k · dk.
  WKVLAB_DEVICE void differentiate_readers(const RoundedTile<Bfloat16>* S, const PerStep& log,
                                           PerStep& ending, KeyRows& dk, PerStep& along_k) {
    KeyRows d[kCount] = {};
    PerStep along[kCount];
    add_state_products(d, S, own_.d_reads);
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      along[n] =
          scale_and_dot(d[n], exp2_of(log) * own_.factors.of_reader[n].by_row(), own_.keys[n]);
      ending = ending + along[n];
    }
    WKVLAB_NO_UNROLL
    for (int i = 0; i <= wave_ && wave_ < place_.chunks; ++i) {
      SharedChunk& other = chunks_[i];
      const int gap = (wave_ - i) * kTile;
      Tile d_scores[kCount] = {};
      Tile scores[kCount] = {};
      add_row_products(d_scores, own_.d_reads, other.written);
      add_row_products(scores, own_.keys, other.keys[kA]);
      const Tile decayed_writers = exp2_of(log - (other.log.by_column() + log_before(i))) *
                                   other.factors.of_writer.by_column();
      Operand<Bfloat16> weights[kCount];
      Tile paths{};
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n) {
        const Tile weight =
            only_where(d_scores[n] * decayed_writers * own_.factors.of_reader[n].by_row(),
                       [&](int t, int s) { return sees(n, t + gap, s); });
        weights[n] = to_operand<Bfloat16>(weight);
        along[n] = along[n] + row_sums(weight * scores[n]);
        paths = paths + weight * scores[n];
      }
      ending = ending + row_sums(only_where(paths, [&](int t, int s) { return s < t + gap; }));
      WKVLAB_UNROLL
      for (int c = 0; c < kTiles; ++c) {
        const auto by_channel = other.keys[kA].template transposed_tile<Side::right>(c);
        WKVLAB_UNROLL
        for (int n = 0; n < kCount; ++n) multiply_add(d[n].at[c], weights[n], by_channel);
      }
    }
    finish(kQ, d[kQ], along[kQ], pass_.dq);
    if constexpr (Algebra::kHasRankOne) {
      dk = d[kA];
      along_k = along[kA];
    }
  }

  /// Stores dβ, and completes dk.
  WKVLAB_DEVICE void differentiate_writer(const Chunk& chunk, const RoundedTile<Bfloat16>* dS,
                                          const PerStep& log, float whole_log, PerStep& ending,
                                          KeyRows& dk, PerStep& along_k) {
    KeyRows db[1] = {};
    add_state_products(db, dS, &own_.written);
    const PerStep writer = own_.factors.of_writer.by_row();
    PerStep along = scale_and_dot(db[0], exp2_of(whole_log - log), own_.keys[kA]);
    own_.outlasting.put(writer * along);
    WKVLAB_NO_UNROLL
    for (int i = wave_; i < place_.chunks; ++i) {
      SharedChunk& other = chunks_[i];
      const int gap = (i - wave_) * kTile;
      Tile d_scores[kCount] = {};
      Tile scores[kCount] = {};
      add_row_products(d_scores, own_.written, other.d_reads);
      add_row_products(scores, own_.keys[kA], other.keys);
      const Tile decays = exp2_of(other.log.by_column() + log_before(i) - log);
      Tile paths{};
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n) {
        const Tile weight =
            only_where(d_scores[n] * decays * other.factors.of_reader[n].by_column(),
                       [&](int s, int t) { return sees(n, t + gap, s); });
        paths = paths + weight * scores[n];
        const auto weights = to_operand<Bfloat16>(weight);
        WKVLAB_UNROLL
        for (int c = 0; c < kTiles; ++c) {
          multiply_add(db[0].at[c], weights,
                       other.keys[n].template transposed_tile<Side::right>(c));
        }
      }
      along = along + row_sums(paths);
      ending =
          ending - writer * row_sums(only_where(paths, [&](int s, int t) { return s < t + gap; }));
    }
    WKVLAB_UNROLL
    for (int c = 0; c < kTiles; ++c) dk.at[c] = dk.at[c] + db[0].at[c] * writer;
    along_k = along_k + writer * along;
    if constexpr (Algebra::kHasRankOne) {
      chunk.store_steps(pass_.d_beta, along * own_.factors.inverse_norms[kA].by_row());
    }
  }

  /// Σ S ⊙ dS is the trace of their product. The waves share out the tiles.
  WKVLAB_DEVICE void put_whole_paths(const RoundedTile<Bfloat16>* S,
                                     const RoundedTile<Bfloat16>* dS, float whole_log) {
    Tile sum{};
    WKVLAB_NO_UNROLL
    for (int j = wave_; j < place_.value_tiles(); j += kSegmentChunks) {
      WKVLAB_UNROLL
      for (int c = 0; c < kTiles; ++c) {
        const int at = (j * kTiles + c) * kWaveSize;
        multiply_add(sum, to_operand<Bfloat16>(for_right_side(S[at])),
                     to_operand<Bfloat16>(for_right_side(dS[at])));
      }
    }
    float trace = 0;
    sum.for_each([&](float x, int row, int column) { trace += row == column ? x : 0; });
    trace = sum_over_lanes(trace, kWaveSize);
    if (lane_index() == 0) own_.whole_paths = trace * fast_exp2(whole_log);
  }

  /// Takes a gradient back through the normalization, given its product with the keys, and adds it
  /// to the group's. The group's last head stores the sum.
  WKVLAB_DEVICE void finish(Reader key, KeyRows& d, const PerStep& along, const Array& result) {
    if (Algebra::kHasRankOne && pass_.keys.normalize) {
      const PerStep inverse = own_.factors.inverse_norms[key].by_row();
      const PerStep share = along * inverse * inverse;
      WKVLAB_UNROLL
      for (int c = 0; c < kTiles; ++c)
        d.at[c] = d.at[c] - as_sums(own_.keys[key].template tile<Side::left>(c)) * share;
    }
    if (!place_.add_to_group(key, 0, d.at)) return;
    WKVLAB_UNROLL
    for (int c = 0; c < kTiles; c += 2) {
      WKVLAB_UNROLL
      for (int half = 0; half < 2; ++half)
        own_.leaving.put(half, round_to<Bfloat16>(d.at[c + half].at));
      store_band(own_.leaving, place_.of_keys, result, c * kTile);
    }
  }

  /// The paths through step t are those that end at t or later, less those that start there or
  /// later; and those that start before t and outlast the segment.
  WKVLAB_DEVICE void store_dw(const Chunk& chunk, float w, float own_log) const {
    const int t = own_step();
    float sum = 0;
    WKVLAB_NO_UNROLL
    for (int i = 0; i < kSegmentChunks; ++i) {
      const SharedChunk& other = chunks_[i];
      const int first_later = t + (wave_ - i) * kTile;
      sum += other.whole_paths;
      WKVLAB_UNROLL
      for (int s = 0; s < kTile; ++s) {
        const float later = other.ending.at[s];
        const float earlier = other.outlasting.at[s];
        sum += s >= first_later ? later : earlier;
      }
    }
    // Where λ is zero the sum holds only its own rounding, which the raw form's slope would blow
    // up.
    const float dw =
        wkv4::log_decay_gradient(pass_.keys.heads.decay, w, own_log <= kLeastLog ? 0 : sum);
    if (lane_index() < kTile) chunk.store_one(pass_.dw, chunk.row(pass_.dw, t), t, dw);
  }

  const SegmentPlace<N>& place_;
  const KeyGradients& pass_;
  const int wave_ = place_.wave;
  SharedChunk* chunks_;
  SharedChunk& own_;
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
