// gradients/key_gradients.hpp with a block for each band of keys, and a thread for each channel of
// each chunk. It finishes a channel at any decay (channel_gradients.hpp), or with more help from
// the matrix cores if the block's decays are all mild (mild_gradients.hpp).
#pragma once

#include "optimized/gpu/bounds.hpp"
#include "optimized/matrix_state/chunked/gradients/sums.hpp"
#include "optimized/matrix_state/chunked/staged/mild_gradients.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::staged {

/// kSliced is for more values than shared memory holds at a time.
template <class Algebra, bool kSliced>
class ChannelBlock {
  static constexpr int N = kPairs<Algebra>;
  static constexpr int kSlice = 64;
  using Values = ChunkValues<Algebra, T, kSlice>;

  struct Operands {
    Values values[kSegmentChunks];
    ChannelRows<kBand> keys[kSegmentChunks][2 * N];
    float decay[kSegmentChunks][kBand];
    Pack<std::uint8_t, kSegmentChunks> is_steep;
  };

 public:
  struct Shared {
    union {
      Operands operands;
      ValueSums<Algebra> sums[kSegmentChunks];
      std::conditional_t<Algebra::kRankOne, MildSums, char> mild_sums[kSegmentChunks];
    };
    KeyStage<Algebra, kBand> stages[kSegmentChunks];
  };

  WKVLAB_DEVICE ChannelBlock(const KeyGradients& pass, const PlainArrays<Algebra>& op,
                             Shared& shared)
      : pass_(pass), heads_(pass.heads), op_(op), shared_(shared) {}

  WKVLAB_DEVICE void run() {
    const auto bands = static_cast<unsigned>(heads_.key_bands());
    const auto count = static_cast<unsigned>(heads_.H);
    const Index head = blockIdx.x / bands % count;
    const Index slot = blockIdx.x / bands / count;
    first_channel_ = static_cast<int>(blockIdx.x % bands) * kBand;
    const Segment segment = Segments{}.in_slot(heads_.sequences, slot);
    if (segment.steps <= 0 || heads_.leaves_out(segment.sequence, head)) return;
    const auto chunk = Chunk<T>::at(heads_.sequences, segment.sequence,
                                    Segments{kTile}.first_slot(heads_.sequences, segment.sequence),
                                    head, segment.first + Index{wave_} * kTile);
    stage().start_fetch(op_, chunk, first_channel_, lane_index());
    load_values(chunk, 0);
    KeptColumns<T> kept(pass_, slot, head, first_channel_);
    kept.read(0);
    kept.prefetch();
    finish_copies();
    sync_wave();
    decay_keys(chunk);
    __syncthreads();

    StateSums<Algebra> sums;
    ScoreSums<Algebra, T, Values> scores{values(wave_)};
    sum_over_values(chunk, kept, sums, scores);
    if constexpr (Algebra::kRankOne) {
      if (bits_as<std::uint32_t>(shared_.operands.is_steep) == 0)
        return finish_mild(chunk, sums, scores.of);
    }
    finish(chunk, sums, scores.of);
  }

  // What a Square asks of its segment.
  WKVLAB_DEVICE Values& values(int chunk) const { return shared_.operands.values[chunk]; }
  WKVLAB_DEVICE const float* decay(int chunk) const { return shared_.operands.decay[chunk]; }
  WKVLAB_DEVICE Operand<T> key(int chunk, Key key, int half) const {
    return shared_.operands.keys[chunk][key].template transposed_tile<Side::left>(half);
  }

 private:
  WKVLAB_DEVICE auto& stage() const { return shared_.stages[wave_]; }
  /// Of the stage. The lane's row in all other tables is its own number.
  static WKVLAB_DEVICE int column() { return channel_of_row(lane_index()); }

  WKVLAB_DEVICE void load_values(const Chunk<T>& chunk, int first) const {
    auto& tables = values(wave_).of;
    const auto V = static_cast<int>(heads_.V);
    values(wave_).copy_feedback(pass_, chunk, first);
    ValueTable<T, kSlice>{tables[Value::V], chunk, first, V}.copy_from_packed(op_.v);
    fetch_values(ValueTable<T, kSlice>{tables[Value::dY], chunk, first, V}, op_.y);
  }

  WKVLAB_DEVICE void reload_values(const Chunk<T>& chunk, int first) const {
    __syncthreads();
    load_values(chunk, first);
    finish_copies();
    __syncthreads();
  }

  WKVLAB_DEVICE void add_offset(const Chunk<T>& chunk, Series& w) const {
    if (!Algebra::kRankOne || !op_.w_offset) return;
    const float offset = op_.element(op_.w_offset, chunk.head, first_channel_ + column());
    update(w, [&](float x, int) { return x + offset; });
  }

  WKVLAB_DEVICE void read_w(const Chunk<T>& chunk, Series& w) const {
    stage().read_w(op_.decay, column(), w);
    add_offset(chunk, w);
  }

  WKVLAB_DEVICE void decay_keys(const Chunk<T>& chunk) const {
    Operands& operands = shared_.operands;
    Channel<Algebra> x;
    x.read(stage(), op_.decay, column());
    add_offset(chunk, x.decay);
    to_decay(heads_.decay, chunk, x.decay);
    const float whole = x.decay_keys(heads_.scale);
    for_each_key<Algebra>(
        [&](Key key) { operands.keys[wave_][key].put(lane_index(), x.keys[key]); });
    operands.decay[wave_][lane_index()] = whole;
    if constexpr (Algebra::kRankOne) {
      const bool is_steep = in_any_lane(!is_mild(x.decay, whole));
      if (lane_index() == 0) operands.is_steep.at[wave_] = is_steep ? 1 : 0;
    }
  }

  WKVLAB_DEVICE void sum_over_values(const Chunk<T>& chunk, KeptColumns<T>& kept,
                                     StateSums<Algebra>& sums,
                                     ScoreSums<Algebra, T, Values>& scores) const {
    const int V = heads_.value_bands() * kBand;
    const int end = kSliced ? V : kSlice;
    // With the rank-one term, registers hold only one kind of sum in the making. The other comes
    // second, and if V takes several slices it fetches them again.
    WKVLAB_NO_UNROLL
    for (int first = 0; first < end; first += kSlice) {
      if (first > 0) reload_values(chunk, first);
      WKVLAB_NO_UNROLL
      for (int column = first; column < first + kSlice && column < V; column += kTile)
        add_state_sums<true>(*this, wave_, kept, column, column % kSlice / kTile,
                             column + kTile < V, sums);
      if (!Algebra::kRankOne) scores.template add_columns<kSlice>();
    }
    if constexpr (Algebra::kRankOne) {
      WKVLAB_NO_UNROLL
      for (int first = 0;; first += kSlice) {
        scores.template add_columns<kSlice>();
        if (first + kSlice >= end) break;
        reload_values(chunk, first);
      }
    }
  }

  template <class Matrix>
  static WKVLAB_DEVICE void publish(StateSums<Algebra>& sums, Matrix (&of_keys)[2 * N],
                                    float* of_decay) {
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half, of_decay += kTile) {
      for_each_key<Algebra>([&](Key key) { of_keys[key].put_tile(0, half, sums.of[key][half]); });
      sums.of_decay[half].for_each(
          [&](float x, int row, int other) { store_if(row == other, of_decay + row, x); });
    }
  }

  WKVLAB_DEVICE void read_decay(const Chunk<T>& chunk, Series& lambda) const {
    read_w(chunk, lambda);
    to_decay(heads_.decay, chunk, lambda);
  }

  /// A key's gradient takes its place in the stage.
  WKVLAB_DEVICE void put_gradient(Key key, int t, float x) const {
    assign(stage().keys[key][t][column()], x * (key == Key::r ? heads_.scale : 1));
  }

  WKVLAB_DEVICE void finish_mild(const Chunk<T>& chunk, StateSums<Algebra>& sums,
                                 const Tile (&scores)[N][N]) const {
    auto& decayed = shared_.operands.keys[wave_];
    Tile within[N][2] = {};
    sum_over_pairs<Algebra>(decayed, decay(wave_), scores, sums.of, within);
    const RoundedKeys rounded(decayed, lane_index());
    const float whole = decay(wave_)[lane_index()];
    __syncthreads();  // the sums take the operands' place

    MildSums& mild = shared_.mild_sums[wave_];
    publish(sums, mild.of_keys, mild.of_states);
    WKVLAB_UNROLL
    for (int i = 0; i < 2 * N; ++i) mild.within[i / 2].put_tile(i % 2, 0, within[i / 2][i % 2]);
    sync_wave();

    Series lambda;
    Series dw;
    read_decay(chunk, lambda);
    mild_gradients(mild, rounded, lane_index(), lambda, whole, dw,
                   [&](Key key, int t, float x) { put_gradient(key, t, x); });
    Series w;
    read_w(chunk, w);
    through_log_decay(heads_.decay, w, dw);
    flush(chunk, dw);
  }

  WKVLAB_DEVICE void finish(const Chunk<T>& chunk, StateSums<Algebra>& sums,
                            const Tile (&scores)[N][N]) const {
    __syncthreads();  // the sums take the operands' place
    ValueSums<Algebra>& published = shared_.sums[wave_];
    publish(sums, published.with_state, published.of_states);
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) {
      Pack<float, N * N> dots;
      for_each_score<Algebra>([&](int n, int m) { dots.at[n * N + m] = scores[n][m].at[e]; });
      published.with_values[arch::row(e)][arch::column(e)] = dots;
    }
    sync_wave();

    const int channel = first_channel_ + column();
    const float u = Algebra::kBonus ? op_.bonus(chunk.head, channel) : 0;
    ChannelGradients<Algebra> g;
    WKVLAB_UNROLL
    for (int m = 0; m < N; ++m) stage().read(writer(m), column(), g.writers[m]);
    read_decay(chunk, g.lambda);
    // The readers stay in the stage, to spare registers.
    const float du = g.run(
        published, lane_index(), u,
        [&](Key key, int t) {
          return widen(stage().keys[key][t][column()]) * (key == Key::r ? heads_.scale : 1);
        },
        [&](Key key, int t, float x) { put_gradient(key, t, x); });
    WKVLAB_UNROLL
    for (int i = 0; i < N * kTile; ++i)
      put_gradient(writer(i / kTile), i % kTile, g.d_writers[i / kTile][i % kTile]);
    if (Algebra::kBonus && chunk.exists != 0 && channel < heads_.K)
      op_.du.part(chunk)[channel] = du;
    Series w;
    read_w(chunk, w);
    through_decay(heads_.decay, w, g.lambda, g.d_lambda);
    flush(chunk, g.d_lambda);
  }

  WKVLAB_DEVICE void flush(const Chunk<T>& chunk, const Series& dw) const {
    sync_wave();  // wkv5 wants a float32 dw of a 16-bit w, and that covers other lanes' w
    stage().write_w(op_.dw, column(), dw);
    sync_wave();
    stage().flush_gradients(op_, chunk, first_channel_, fresh_lane_index());
  }

  const KeyGradients& pass_;
  const Heads& heads_;
  const PlainArrays<Algebra>& op_;
  Shared& shared_;
  const int wave_ = uniform_wave_index();
  int first_channel_ = 0;
};

template <class Algebra, bool kSliced>
__global__ void WKVLAB_LAUNCH_BOUNDS(kSegmentChunks* kBand, Algebra::kRankOne ? 3 : 4)
    channel_gradients(WKVLAB_BY_VALUE const KeyGradients pass,
                      WKVLAB_BY_VALUE const PlainArrays<Algebra> op) {
  using Block = ChannelBlock<Algebra, kSliced>;
  if constexpr (arch::kHasMatrixCores)
    Block(pass, op, block_shared<typename Block::Shared>()).run();
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::staged
