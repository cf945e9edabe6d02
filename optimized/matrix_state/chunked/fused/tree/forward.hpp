// The sweep's work on its slots, for an op with a bonus and without the rank-one term.
#pragma once

#include "optimized/matrix_state/chunked/fused/traffic.hpp"
#include "optimized/matrix_state/chunked/fused/tree/one_anchor.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// A chunk's decay, and each wave's share of its scores. The matrix cores add those up.
template <int K>
struct ScoreShares {
  RoundedTile<Bfloat16> shares[K / kTile][kWaveSize];
  alignas(16) float decay[K];

  WKVLAB_DEVICE void put(const auto& traffic, const Tile& share, const PerStep& whole) {
    shares[traffic.own_tile()][lane_index()] =
        for_right_side<Bfloat16>(round_to<Bfloat16>(share.at));
    WKVLAB_UNROLL
    for (int i = 0; i < 2; ++i)
      store_if(lane_index() % 4 == 0, &decay[traffic.own_channel(i)], whole.at[i]);
  }
};

/// What the algebra takes for a chunk. The shares are transposed already, if it is to go back.
template <int K>
struct SharedScores {
  struct {
    Table<Bfloat16, K>* keys;
    const float* decay;
  } prepared;
  const ScoreShares<K>& found;

  struct Product {
    const ScoreShares<K>& found;
    const Values<Bfloat16, 1>& values;

    friend WKVLAB_DEVICE Sums<1> operator+(Sums<1> sums, const Product& product) {
      WKVLAB_UNROLL
      for (const auto& share : product.found.shares) {
        multiply_add(sums.at[0], product.values.at[0],
                     to_operand<Bfloat16>(for_right_side<Bfloat16>(share[lane_index()])));
      }
      return sums;
    }
  };

  WKVLAB_DEVICE SharedScores(Table<Bfloat16, K>* keys, const ScoreShares<K>& found)
      : prepared{keys, found.decay}, found(found) {}

  WKVLAB_DEVICE const SharedScores& scores(Key /*reader*/, Key /*writer*/) const { return *this; }
  WKVLAB_DEVICE const SharedScores& transposed_scores(Key /*reader*/, Key /*writer*/) const {
    return *this;
  }
  WKVLAB_DEVICE Product operator*(const Values<Bfloat16, 1>& values) const {
    return {found, values};
  }
};

template <class Algebra, class T, int K, int kSlabs, int kSlots>
class TreeChunks {
  static_assert(kSlots == 4);
  using Mover = Traffic<Algebra, T, K, kSlabs>;

 public:
  static constexpr bool kDecaysApart = false;

  struct Slot {
    Table<T, K> keys[2];
    Table<T, K> values;  ///< The outputs take their place.
    DecayTable<K> w;
    ScoreShares<K> found;
  };

  WKVLAB_DEVICE TreeChunks(const Mover& traffic, Slot* slots)
      : traffic_(traffic), slots_(slots), u_(traffic.per_channel(traffic.op.u)) {}

  /// Of two chunks. No load can pass a store, so all loads come first.
  WKVLAB_DEVICE void decay_keys(int first) const {
    const Heads& heads = traffic_.sweep.heads;
    Slot* slots = slots_ + first;
    Tile w[2];
    Tile keys[2][2];
    traffic_.template read_w<T>(slots, w);
    WKVLAB_UNROLL
    for (int i = 0; i < 4; ++i)
      keys[i / 2][i % 2] = traffic_.template read<T>(slots[i / 2].keys[i % 2]);
    sync_wave();
    const DecayFactors factors[] = {{heads.decay, w[0]}, {heads.decay, w[1]}};
    if (OneAnchor::suits(factors[0].log_lambda) && OneAnchor::suits(factors[1].log_lambda)) {
      decay_by<OneAnchor>(factors, keys, slots);
    } else {
      decay_by<Tree>(factors, keys, slots);
    }
  }

  WKVLAB_DEVICE Sums<kSlabs> forward(Slot& slot, auto& S, const Values<T, kSlabs>& V) const {
    return Algebra::forward(SharedScores<K>(slot.keys, slot.found), S, V);
  }

 private:
  template <class Anchors>
  WKVLAB_DEVICE void decay_by(const DecayFactors (&factors)[2], const Tile (&keys)[2][2],
                              Slot* slots) const {
    WKVLAB_UNROLL
    for (int c = 0; c < 2; ++c) {
      Tile r = keys[c][Key::r] * traffic_.sweep.heads.scale;
      Tile k = keys[c][Key::k];
      const Tile own_step = r * k * u_;
      const Anchors anchors(factors[c].lambda, r, k);
      slots[c].keys[Key::r].store(traffic_.own_tile(), round_to<T>(r.at));
      slots[c].keys[Key::k].store(traffic_.own_tile(), round_to<T>(k.at));
      slots[c].found.put(traffic_, anchors.template scores<false>(own_step), anchors.whole);
    }
  }

  const Mover traffic_;
  Slot* const slots_;
  const PerStep u_;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
