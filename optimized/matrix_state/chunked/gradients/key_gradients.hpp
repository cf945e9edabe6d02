// The gradients of the keys and of w. Once the two sweeps have left z and dz, the rows of the state
// no longer depend on each other, and their checkpoints cut time into independent segments. So a
// block takes one segment of one head, with a wave for each of its four chunks. For each band of
// keys:
//
//   1. Each wave decays its chunk's keys, as the sweep does.
//   2. Each wave brings S from the segment's start, and dS from its end, to its own chunk, and
//      takes the sums over V (sums.hpp).
//   3. Each wave finishes its chunk's gradients (finish.hpp).
#pragma once

#include <algorithm>

#include "optimized/gpu/bounds.hpp"
#include "optimized/matrix_state/chunked/gradients/finish.hpp"
#include "optimized/matrix_state/chunked/sweep/prepare.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

template <class Op, class T>
class GradientBlock {
  using Algebra = typename Op::Algebra;
  static constexpr int N = kPairs<Algebra>;
  /// The columns of values that shared memory holds at a time.
  static constexpr int kSlice =
      kHasFewRegisters ? kBand : std::min(Op::kLargestHead, 128 / kPieces<T>);
  /// Whether one half of a band waits in shared memory while the other is finished.
  static constexpr bool kParks = kWaveSize == 32 && (kHasFewRegisters || kPieces<T> == 2);
  using Values = ChunkValues<Algebra, T, kSlice>;
  using Half = HalfBand<Algebra>;
  static constexpr int kParked = (2 * N + (Algebra::kBonus ? 2 : 1)) * arch::kElements / 4;

 public:
  struct Shared {
    Values chunks[kSegmentChunks];
    union {
      /// S crosses all chunks but the last, by their writers. dS crosses all but the first, by
      /// readers.
      SharedTiles<T, kBand> crossings[2][kSegmentChunks - 1][N];
      Pack<float, 4> parked[kParks ? kParked : 1][kWaves * kWaveSize];
    };
    float decays[kSegmentChunks][kBand];
  };

  WKVLAB_DEVICE GradientBlock(const KeyGradients& pass, const Op& op, Shared& shared)
      : pass_(pass), heads_(pass.heads), op_(op), shared_(shared) {}

  WKVLAB_DEVICE void run() {
    const Index slot = uniform(blockIdx.x / static_cast<unsigned>(heads_.H));
    const Index head = uniform(blockIdx.x % static_cast<unsigned>(heads_.H));
    const Segment segment = Segments{}.in_slot(heads_.sequences, slot);
    if (segment.steps <= 0 || heads_.leaves_out(segment.sequence, head)) return;
    const auto chunk = Chunk<T>::at(heads_.sequences, segment.sequence,
                                    Segments{kTile}.first_slot(heads_.sequences, segment.sequence),
                                    head, segment.first + Index{wave_} * kTile);
    op_.prefetch_keys(chunk);
    if (!kHasFewRegisters) load_values(chunk);
    auto summary = op_.summarize(chunk);
    ScoreGradients<Algebra, T> scores;
    if constexpr (!kHasFewRegisters) {
      finish_copies();
      sync_wave();
      ScoreSums<Algebra, T, Values> score_sums{values(wave_)};
      for_each_slice(chunk, [&](int count) { add_scores(score_sums, count); });
      scores = {score_sums.of, nullptr};
    }

    WKVLAB_NO_UNROLL
    for (int channel = 0; channel < heads_.K; channel += kBand) {
      typename Op::Loads loads;
      const BandSource<Op, T> source{heads_, op_, chunk, summary, loads, channel};
      KeptColumns<T> kept(pass_, slot, head, channel);
      if constexpr (!kHasFewRegisters) {
        loads = op_.fetch_keys(chunk, channel);
        kept.prefetch();
        kept.read(first_column_);
      }
      if (channel > 0) __syncthreads();
      if (kHasFewRegisters) load_values(chunk);
      decay_keys(source);
      __syncthreads();

      // Where registers are few, each band finds the scores' gradients again, in the values' place.
      ScoreSums<Algebra, T, Values> score_sums{values(wave_)};
      StateSums<Algebra> sums;
      const int at_hand = first_column_;
      for_each_slice(chunk, [&](int count) {
        if (kHasFewRegisters) add_scores(score_sums, count);
        if (!kHasFewRegisters && first_column_ != at_hand) kept.read(first_column_);
        WKVLAB_NO_UNROLL
        for (int j = 0; j < count / kTile; ++j) {
          add_state_sums<!kHasFewRegisters && kPieces<T> == 1>(
              *this, wave_, kept, first_column_ + j * kTile, j, (j + 1) * kTile < count, sums);
        }
      });
      if (!kHasFewRegisters) loads = op_.fetch_keys(chunk, channel);
      if (kParks || kHasFewRegisters) __syncthreads();
      if (chunk.exists == 0) continue;
      if constexpr (kHasFewRegisters) scores = {score_sums.of, values(wave_).of};
      finish(source, scores, sums, summary);
    }
    if (chunk.exists != 0) op_.finish_key_gradients(chunk, summary);
  }

  // What a Square asks of its segment.
  WKVLAB_DEVICE auto& values(int chunk) const { return shared_.chunks[chunk]; }
  WKVLAB_DEVICE const float* decay(int chunk) const { return shared_.decays[chunk]; }
  WKVLAB_DEVICE Operand<T> key(int chunk, Key key, int half) const {
    return crossing(chunk, key).template transposed_tile<Side::left>(half);
  }

 private:
  WKVLAB_DEVICE auto& crossing(int chunk, Key key) const {
    return shared_.crossings[key % 2][is_reader(key) ? chunk - 1 : chunk][pair_of(key)];
  }

  WKVLAB_DEVICE void load_values(const Chunk<T>& chunk) const {
    auto& tables = values(wave_).of;
    const auto V = static_cast<int>(heads_.V);
    values(wave_).copy_feedback(pass_, chunk, first_column_);
    if constexpr (kFirstWriter<Algebra> == 0)
      op_.load_values(chunk, ValueTable<T, kSlice>{tables[Value::V], chunk, first_column_, V});
    op_.load_output_gradients(chunk,
                              ValueTable<T, kSlice>{tables[Value::dY], chunk, first_column_, V});
  }

  static WKVLAB_DEVICE void add_scores(ScoreSums<Algebra, T, Values>& sums, int count) {
    WKVLAB_NO_UNROLL
    for (int band = 0; band < count / kBand; ++band) sums.template add_columns<kBand>(2 * band);
  }

  /// Calls visit(columns) for each slice. They go to and fro, to start with the one that is at
  /// hand.
  template <class Visit>
  WKVLAB_DEVICE void for_each_slice(const Chunk<T>& chunk, Visit visit) {
    const int V = heads_.value_bands() * kBand;
    const int step = first_column_ == 0 ? kSlice : -kSlice;
    WKVLAB_NO_UNROLL
    for (;;) {
      if (chunk.exists != 0) visit(V - first_column_ < kSlice ? V - first_column_ : kSlice);
      if (first_column_ + step < 0 || first_column_ + step >= V) break;
      first_column_ += step;
      __syncthreads();
      load_values(chunk);
      finish_copies();
      __syncthreads();
    }
  }

  /// Moves a half to shared memory, or back.
  template <bool kBack>
  WKVLAB_DEVICE void park(Half& half) const {
    if constexpr (kParks) {
      const auto nth_tile = [&](int n) -> Tile& {
        if (n < 2 * N) return half.keys[n];
        if (n == 2 * N) return half.decay;
        return half.u;
      };
      WKVLAB_UNROLL
      for (int i = 0; i < kParked; ++i) {
        constexpr int kEach = arch::kElements / 4;
        Tile& tile = nth_tile(i / kEach);
        Pack<float, 4>& place = shared_.parked[i][pinned_thread()];
        Pack<float, 4> words = kBack ? place : Pack<float, 4>{};
        WKVLAB_UNROLL
        for (int e = 0; e < 4; ++e) {
          float& x = tile.at[i % kEach * 4 + e];
          x = words.at[e] = kBack ? words.at[e] : x;
        }
        if (!kBack) place = words;
      }
      forget_memory();
    }
  }

  /// Step 3.
  WKVLAB_DEVICE void finish(const BandSource<Op, T>& source,
                            const ScoreGradients<Algebra, T>& scores,
                            const StateSums<Algebra>& sums, typename Op::Summary& summary) const {
    Half halves[2] = {};
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      for_each_key<Algebra>([&](Key key) { halves[half].keys[key] = sums.of[key][half]; });
      halves[half].decay = sums.of_decay[half];
    }
    park<false>(halves[1]);
    TileGradients(source, scores, 0, halves[0]).run();
    park<true>(halves[1]);
    park<false>(halves[0]);
    TileGradients(source, scores, 1, halves[1]).run();
    park<true>(halves[0]);

    Keys d{.u = {{halves[0].u, halves[1].u}}};
    for_each_key<Algebra>([&](Key key) { d[key] = {{halves[0].keys[key], halves[1].keys[key]}}; });
    Band dw{{halves[0].decay, halves[1].decay}};
    const Chunk<T>& chunk = source.chunk;
    if constexpr (!requires { Op::kKeepsZeros; }) {
      if (!chunk.fills(source.channel, heads_.K)) {
        for_each_key<Algebra>([&](Key key) { chunk.clear_idle(d[key], source.channel, heads_.K); });
        chunk.clear_idle(dw, source.channel, heads_.K);
      }
    }
    op_.store_key_gradients(chunk, summary, source.loads(), source.channel, d, dw);
  }

  /// Step 1.
  WKVLAB_DEVICE void decay_keys(const BandSource<Op, T>& source) const {
    const auto put = [&](Key key, int half, const RoundedTile<T>& x) {
      if (wave_ != (is_reader(key) ? 0 : kSegmentChunks - 1)) crossing(wave_, key).put(half, x);
    };
    NoScores none;
    BandPreparation(source, put, shared_.decays[wave_], none).run();
  }

  const KeyGradients& pass_;
  const Heads& heads_;
  const Op& op_;
  Shared& shared_;
  const int wave_ = uniform_wave_index();
  int first_column_ = 0;  ///< Of the slice that is in shared memory.
};

template <class Op, class T>
__global__ void WKVLAB_LAUNCH_BOUNDS(kWaves* kWaveSize, 2)
    chunked_key_gradients(WKVLAB_BY_VALUE const KeyGradients pass, WKVLAB_BY_VALUE const Op op) {
  using Block = GradientBlock<Op, T>;
  if constexpr (arch::kHasMatrixCores)
    Block(pass, op, block_shared<typename Block::Shared>()).run();
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
