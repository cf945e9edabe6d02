// A chunk of a sweep, with one decay for each head: its keys are q and k as they are, and the
// decays join the other factors of each step.
#pragma once

#include "optimized/matrix_state/factored/by_head/decays.hpp"
#include "optimized/matrix_state/factored/scores.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

template <class Algebra, int N>
class ChunkByHead : public Scores<Algebra> {
 public:
  /// It is small enough for the next round's q and k to arrive beside it.
  static constexpr int kRoundsInMemory = 2;
  static constexpr int kFewestBlocks = N == 64 ? 6 : 2;

  static WKVLAB_DEVICE int channel(int tile, int column) { return tile * kTile + column; }

  WKVLAB_DEVICE Rows<N>& reader(Reader key) { return keys_[key]; }
  WKVLAB_DEVICE Rows<N>& writer() { return keys_[kA]; }
  WKVLAB_DEVICE Tile reader_factors(Reader key) const { return from_start_[key].by_column(); }
  WKVLAB_DEVICE Tile writer_factors() const { return to_end_.by_column(); }
  WKVLAB_DEVICE float whole_decay() const { return fast_exp2(log_.whole()); }

  WKVLAB_DEVICE void start_keys(const Keys& keys, const Chunk& /*chunk*/, const Chunk& of_keys) {
    start_loading(keys_[kQ], of_keys, of_bfloat16(keys.q));
    start_loading(keys_[kA], of_keys, of_bfloat16(keys.k));
  }

  /// By one wave, once q and k have arrived.
  WKVLAB_DEVICE Norms prepare(const Keys& keys, const Chunk& chunk, const Chunk& /*of_keys*/,
                              StepLoads loads) {
    Factors& factors = this->factors_;
    const Products<Algebra, N> products(keys_[kQ], keys_[kA]);
    log_.find(keys, chunk, loads);
    const Norms norms = factors.template find_norms<Algebra>(keys, products.squares());
    factors.template find<Algebra>(keys, loads, norms);
    const int own = own_step();
    to_end_.put(factors.of_writer.at[own] * fast_exp2(log_.whole() - log_.at[own]));
    WKVLAB_UNROLL
    for (int n = 0; n < kReaders<Algebra>; ++n) {
      from_start_[n].put(factors.of_reader[n].at[own] * fast_exp2(log_.at[own]));
    }
    this->put_scores(products.with_k,
                     exp2_of(log_.by_row() - log_.by_column()) * factors.of_writer.by_column());
    return norms;
  }

 private:
  Rows<N> keys_[2];
  HeadDecay log_;
  Steps from_start_[2], to_end_;
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
