// A chunk of a sweep, with a decay for each channel. It is prepared a band at a time, and its
// decayed keys are in a band's order of channels.
#pragma once

#include "optimized/matrix_state/factored/by_channel/decays.hpp"
#include "optimized/matrix_state/factored/scores.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

template <class Algebra, int N>
class ChunkByChannel : public Scores<Algebra> {
  static constexpr int kCount = kReaders<Algebra>;

 public:
  static constexpr int kRoundsInMemory = 1;
  static constexpr int kFewestBlocks = N == 64 ? 4 : 2;

  static WKVLAB_DEVICE int channel(int tile, int column) {
    return tile / 2 * kBand + band::channel(tile % 2, column);
  }

  WKVLAB_DEVICE Rows<N>& reader(Reader key) { return readers_[key]; }
  WKVLAB_DEVICE Rows<N>& writer() { return writer_; }
  WKVLAB_DEVICE Tile reader_factors(Reader key) const {
    return this->factors_.of_reader[key].by_column();
  }
  WKVLAB_DEVICE Tile writer_factors() const { return this->factors_.of_writer.by_column(); }
  WKVLAB_DEVICE const Steps* whole_decay() const { return whole_decay_; }

  /// The first band comes to shared memory, and the others to the cache.
  WKVLAB_DEVICE void start_keys(const Keys& keys, const Chunk& chunk, const Chunk& of_keys) {
    incoming_.start(keys, chunk, of_keys, 0);
    prefetch_rows<2 * N>(of_keys, of_bfloat16(keys.q));
    prefetch_rows<2 * N>(of_keys, of_bfloat16(keys.k));
    prefetch_rows<4 * N>(chunk, keys.w_by_channel);
  }

  /// By one wave, once the first band has arrived.
  WKVLAB_DEVICE Norms prepare(const Keys& keys, const Chunk& chunk, const Chunk& of_keys,
                              StepLoads loads) {
    Tile with_k[kCount] = {};
    Squares<Algebra> squares;
    WKVLAB_NO_UNROLL
    for (int first = 0; first < N; first += kBand) {
      if (first > 0) finish_copies();
      const Band w = incoming_.w(keys);
      const Band given[2] = {incoming_.key(kQ), incoming_.key(kA)};
      if (first + kBand < N) incoming_.start(keys, chunk, of_keys, first + kBand);
      squares.add(given);
      add_band(first / kTile, given, BandDecays(keys, chunk, first, w), with_k);
    }
    const Norms norms = this->factors_.template find_norms<Algebra>(keys, squares);
    this->factors_.template find<Algebra>(keys, loads, norms);
    this->put_scores(with_k, writer_factors());
    return norms;
  }

 private:
  WKVLAB_DEVICE void add_band(int first_tile, const Band (&given)[2], const BandDecays& decays,
                              Tile (&with_k)[kCount]) {
    const bool are_mild = decays.are_mild();
    WKVLAB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int tile = first_tile + half;
      const Tile& k = given[kA].half[half];
      const Tile from_start = decays.from_start(half);
      put_whole_decay(whole_decay_[tile], from_start);
      writer_.put(tile, round_to<Bfloat16>((k * decays.to_end(half)).at));
      const auto undecayed = to_operand<Bfloat16>(k * decays.back_to_start(half));
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n) {
        const auto decayed = round_to<Bfloat16>((given[n].half[half] * from_start).at);
        readers_[n].put(tile, decayed);
        if (are_mild) multiply_add(with_k[n], to_operand<Bfloat16>(decayed), undecayed);
      }
    }
    if (are_mild) return;
    // Level 0 stands for each step against itself, with no decay in between.
    WKVLAB_NO_UNROLL
    for (Level level{0}; level.h < kTile; level.h = level.h > 0 ? 2 * level.h : 1) {
      Tile products[kCount] = {};
      WKVLAB_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Tile factors = decays.to_anchor(half, level);
        const auto k = to_operand<Bfloat16>(given[kA].half[half] * factors);
        WKVLAB_UNROLL
        for (int n = 0; n < kCount; ++n)
          multiply_add(products[n], to_operand<Bfloat16>(given[n].half[half] * factors), k);
      }
      WKVLAB_UNROLL
      for (int n = 0; n < kCount; ++n) {
        with_k[n] = with_k[n] + only_where(products[n], [&](int t, int s) {
                      return level.h > 0 ? level.meets(t, s) : s == t;
                    });
      }
    }
  }

  IncomingBand incoming_;
  Rows<N> readers_[kCount], writer_;
  Steps whole_decay_[N / kTile];
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
