// The key gradients with one decay for each head: ../segment.hpp's equations. The decays are then
// numbers for each pair of steps, so the keys stay as they are.
//
//   1. Each wave finds the weights of its own steps: as readers, against each chunk up to its own,
//      and as writers, against each chunk from its own on.
//   2. For each band of keys, while the states' next one is on its way, it adds up their terms and
//      the weighted keys.
//   3. It takes the whole rows back through the normalization.
#pragma once

#include "optimized/matrix_state/factored/by_head/decays.hpp"
#include "optimized/matrix_state/factored/state_bands.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// Heads are padded with zeros to N × N.
template <class Algebra, int N>
class GradientsByHead {
  static constexpr int kCount = kReaders<Algebra>;
  /// Pair p has the wave's readers and chunk p's writer if p ≤ wave, and otherwise the wave's
  /// writer and the readers of chunk p − 1.
  static constexpr int kPairs = kSegmentChunks + 1;

  struct Weights {
    RoundedTile<Bfloat16> of_reader[kCount];
  };

  /// One band of dq and dk.
  struct Found {
    RoundedTile<Bfloat16> of_key[2][2];
  };

  /// Sums of paths at each of the wave's steps. A lane has its own part of each.
  struct Paths {
    PerStep to_reader[kCount] = {};
    PerStep from_writer{};  ///< Without the writer's factor, as is the next.
    PerStep outlasting{};   ///< From the writer to the segment's end.
    PerStep ending{};       ///< Between two steps: those that end here, less those that start here.
    PerStep from_state[kCount] = {};
  };

  struct SharedChunk {
    Rows<N> keys[2];  ///< q and k, which is also the direction of a.
    Rows<N> written, d_reads[kCount];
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
    StateBands<N> states;
  };

  WKVLAB_DEVICE explicit GradientsByHead(const SegmentPlace<N>& place)
      : place_(place),
        pass_(place.pass),
        states_(block_shared<Shared>().states),
        chunks_(block_shared<Shared>().chunks),
        own_(chunks_[wave_]) {
    start_loading(own_.keys[kQ], place.of_keys, of_bfloat16(pass_.keys.q));
    start_loading(own_.keys[kA], place.of_keys, of_bfloat16(pass_.keys.k));
  }

  WKVLAB_DEVICE void run(const Head& head) {
    const Chunk chunk = place_.of_keys.at_head(head.h);
    const StepLoads loads = StepLoads::start(pass_.keys, chunk);
    const Norms norms = place_.norms(head);
    place_.start_values(head, own_.written, own_.d_reads);
    const float own_log = own_.log.find(pass_.keys, chunk, loads);
    own_.factors.template find<Algebra>(pass_.keys, loads, norms);
    finish_copies();
    states_.start(place_, head, 0);
    __syncthreads();

    const float whole_log = log_before(kSegmentChunks);
    const PerStep log = own_.log.by_row() + log_before(wave_);
    Paths paths;
    Weights weights[kPairs] = {};
    WKVLAB_NO_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      chunked::shift_in(weights,
                        p <= wave_ ? as_readers(p, log, paths) : as_writer(p - 1, log, paths));
    }

    const PerStep from_start = exp2_of(log);
    const PerStep to_end = exp2_of(whole_log - log);
    Found found[N / kBand] = {};
    Tile whole_paths{};
    WKVLAB_NO_UNROLL
    for (int first = 0; first < N; first += kBand) {
      finish_copies();
      __syncthreads();
      states_.add_whole_paths(whole_paths, 0, wave_);
      states_.add_whole_paths(whole_paths, 1, wave_);
      BandGradients<kCount> d = states_.times(own_.d_reads, own_.written);
      if (first + kBand < N) {
        __syncthreads();
        states_.start(place_, head, first + kBand);
      }
      decay_state_terms(d, first / kTile, from_start, to_end, paths);
      chunked::shift_in(found, finish_band(d, first / kTile, weights));
    }

    put_paths(chunk, paths);
    put_whole_paths(whole_paths, whole_log);
    if (place_.is_last_member()) {
      store(kQ, found, pass_.dq);
      store(kA, found, pass_.dk);
    }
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

  /// Step 1, against the writer of chunk i.
  WKVLAB_DEVICE Weights as_readers(int i, const PerStep& log, Paths& paths) const {
    SharedChunk& other = chunks_[i];
    const int gap = (wave_ - i) * kTile;
    Tile d_scores[kCount] = {};
    Tile scores[kCount] = {};
    add_row_products(d_scores, own_.d_reads, other.written);
    add_row_products(scores, own_.keys, other.keys[kA]);
    const Tile decayed_writers = exp2_of(log - (other.log.by_column() + log_before(i))) *
                                 other.factors.of_writer.by_column();
    Weights weights;
    Tile all{};
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const Tile weight =
          only_where(d_scores[n] * decayed_writers * own_.factors.of_reader[n].by_row(),
                     [&](int t, int s) { return sees(n, t + gap, s); });
      weights.of_reader[n] = round_to<Bfloat16>(weight.at);
      add_own_part(paths.to_reader[n], weight * scores[n]);
      all = all + weight * scores[n];
    }
    add_own_part(paths.ending, only_where(all, [&](int t, int s) { return s < t + gap; }));
    return weights;
  }

  /// Step 1, against the readers of chunk i.
  WKVLAB_DEVICE Weights as_writer(int i, const PerStep& log, Paths& paths) const {
    SharedChunk& other = chunks_[i];
    const int gap = (i - wave_) * kTile;
    Tile d_scores[kCount] = {};
    Tile scores[kCount] = {};
    add_row_products(d_scores, own_.written, other.d_reads);
    add_row_products(scores, own_.keys[kA], other.keys);
    const Tile decays = exp2_of(other.log.by_column() + log_before(i) - log);
    Weights weights;
    Tile all{};
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const Tile weight = only_where(d_scores[n] * decays * other.factors.of_reader[n].by_column(),
                                     [&](int s, int t) { return sees(n, t + gap, s); });
      weights.of_reader[n] = round_to<Bfloat16>(weight.at);
      all = all + weight * scores[n];
    }
    add_own_part(paths.from_writer, all);
    add_own_part(paths.ending, only_where(all, [&](int s, int t) { return s < t + gap; }) *
                                   -own_.factors.of_writer.by_row());
    return weights;
  }

  static WKVLAB_DEVICE void add_own_part(PerStep& of_lane, const Tile& x) {
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) of_lane.at[band::own_row(e)] += x.at[e];
  }

  /// Step 2.
  WKVLAB_DEVICE void decay_state_terms(BandGradients<kCount>& d, int first_tile,
                                       const PerStep& from_start, const PerStep& to_end,
                                       Paths& paths) const {
    const Band given[2] = {tiles_of(own_.keys[kQ], first_tile),
                           tiles_of(own_.keys[kA], first_tile)};
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n) {
      d.of_readers[n] = d.of_readers[n] * (from_start * own_.factors.of_reader[n].by_row());
      add_products(paths.from_state[n], d.of_readers[n], given[n]);
    }
    d.of_writer = d.of_writer * to_end;
    add_products(paths.outlasting, d.of_writer, given[kA]);
  }

  /// Adds the weighted keys, and the gradients of the group's earlier heads.
  WKVLAB_DEVICE Found finish_band(BandGradients<kCount>& d, int first_tile,
                                  const Weights (&weights)[kPairs]) const {
    WKVLAB_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      if (p == 0 || (p < kSegmentChunks && p <= wave_)) {
        WKVLAB_UNROLL
        for (int n = 0; n < kCount; ++n)
          add_to(d.of_readers[n], weights[p].of_reader[n], chunks_[p].keys[kA], first_tile);
      } else {
        WKVLAB_UNROLL
        for (int n = 0; n < kCount; ++n)
          add_to(d.of_writer, weights[p].of_reader[n], chunks_[p - 1].keys[n], first_tile);
      }
    }
    Band sums[2] = {d.of_readers[kQ], d.of_writer * own_.factors.of_writer.by_row()};
    if constexpr (Algebra::kHasRankOne) sums[kA] = sums[kA] + d.of_readers[kA];
    Found found;
    WKVLAB_UNROLL
    for (int key = 0; key < 2; ++key) {
      place_.add_to_group(static_cast<Reader>(key), first_tile, sums[key].half);
      WKVLAB_UNROLL
      for (int half = 0; half < 2; ++half)
        found.of_key[key][half] = round_to<Bfloat16>(sums[key].half[half].at);
    }
    return found;
  }

  /// Stores dβ, and keeps what dw and the normalization need.
  WKVLAB_DEVICE void put_paths(const Chunk& chunk, const Paths& paths) {
    const PerStep writer = own_.factors.of_writer.by_row();
    PerStep ending = paths.ending;
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n) ending = ending + paths.from_state[n];
    own_.ending.put(across_row(ending));
    own_.outlasting.put(writer * across_row(paths.outlasting));
    if constexpr (Algebra::kHasRankOne) {
      const PerStep from_writer = paths.from_writer + paths.outlasting;
      chunk.store_steps(pass_.d_beta,
                        across_row(from_writer) * own_.factors.inverse_norms[kA].by_row());
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n)
        along_[n] = along_[n] + paths.to_reader[n] + paths.from_state[n];
      along_[kA] = along_[kA] + writer * from_writer;
    }
  }

  WKVLAB_DEVICE void put_whole_paths(Tile on_diagonal, float whole_log) const {
    float trace = 0;
    on_diagonal.for_each([&](float x, int row, int column) { trace += row == column ? x : 0; });
    trace = sum_over_lanes(trace, kWaveSize);
    if (lane_index() == 0) own_.whole_paths = trace * fast_exp2(whole_log);
  }

  /// Step 3. The wave's values have been used, so the rows leave through their place.
  WKVLAB_DEVICE void store(Reader key, const Found (&found)[N / kBand], const Array& result) const {
    const bool corrects = Algebra::kHasRankOne && pass_.keys.normalize;
    const PerStep inverse = corrects ? own_.factors.inverse_norms[key].by_row() : PerStep{};
    const PerStep share = across_row(along_[key]) * inverse * inverse;
    sync_wave();
    WKVLAB_UNROLL
    for (int c = 0; c < N / kTile; ++c) {
      RoundedTile<Bfloat16> d = found[c / 2].of_key[key][c % 2];
      if (corrects) {
        const Tile given = as_sums(own_.keys[key].template tile<Side::left>(c));
        d = round_to<Bfloat16>((to_tile<Bfloat16>(d) - given * share).at);
      }
      own_.written.put(c, d);
    }
    store_rows(own_.written, place_.of_keys, result);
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
  StateBands<N>& states_;
  SharedChunk* chunks_;
  SharedChunk& own_;
  PerStep along_[2] = {};  ///< This lane's part of q · dq and of k · dk, over the whole group.
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
