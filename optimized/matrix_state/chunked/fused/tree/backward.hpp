// The whole backward pass in one kernel, for an op with a bonus and without the rank-one term. The
// states of a segment are replayed. Then for each chunk, last to first, with a barrier after each
// of the first two lines, a wave takes
//
//   its channels   climbs the tree, which decays the keys and scores them
//   its values     shares dS, carries it back through the chunk, and finds dv
//   its channels   multiplies S and dS by the chunk's values, and comes down the tree
//
// A wave whose channels decay mildly in the chunk takes one anchor in place of the tree.
#pragma once

#include "optimized/matrix_state/chunked/fused/held_states.hpp"
#include "optimized/matrix_state/chunked/fused/state.hpp"
#include "optimized/matrix_state/chunked/fused/tree/forward.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// Keys and values are both padded with zeros to K.
template <class Algebra, int K>
class TreeBackward {
  using T = Bfloat16;
  using Mover = Traffic<Algebra, T, K, 1>;
  static constexpr int kTiles = K / kTile;
  static constexpr int kLast = kSegmentChunks - 1;

  struct Slot {
    Table<T, K> keys[2];  ///< Their gradients take their place, and so does that of w.
    DecayTable<K> w;
    Table<T, K> v, dy;

    template <bool kByColumn>
    WKVLAB_DEVICE Operand<T> values(Value /*value*/, int j) {
      return v.template load<Side::right, kByColumn>(j);
    }
  };

 public:
  using Op = PlainArrays<Algebra>;
  static constexpr int kThreads = Mover::kTeamThreads;
  static constexpr int kResident = 2;

  struct Shared {
    Slot slots[kSegmentChunks];
    // These are of the chunk at hand.
    Table<T, K> decayed[2];
    Table<T, K> dS[kTiles];  ///< For each 16 values.
    Table<T, K> dv;
    ScoreShares<K> found;
  };

  WKVLAB_DEVICE TreeBackward(const Sweep& sweep, const Op& op, Shared& shared)
      : traffic_(sweep, op), heads_(sweep.heads), shared_(shared), u_(traffic_.per_channel(op.u)) {}

  WKVLAB_DEVICE void run() {
    const auto& walk = traffic_.walk;
    if (walk.is_idle()) return;
    walk.begin(dS_);
    Extent extent{.first_chunk = walk.rounds * kSegmentChunks};  // the first round only fetches
    WKVLAB_NO_UNROLL
    do {
      HeldStates<T, K> states;
      states.fetch(traffic_, extent);
      if (extent.count > 0) replay(states);
      const Extent next = traffic_.extent_from(extent.first_chunk - kSegmentChunks);
      states.prefetch(traffic_, next);
      finish_copies();
      __syncthreads();
      WKVLAB_NO_UNROLL
      for (int c = kLast; c >= 0; --c) {
        if (c == 0) states.put_in_order();
        if (extent.has(c)) cross(extent, next, c, states);
        if (!extent.has(c) && c < kLast) exchange(extent, next, c + 1);
        states.drop();
        if (c == kLast) states.fetch(traffic_, extent);
      }
      finish_copies();
      __syncthreads();
      exchange(extent, next, 0);
      extent = next;
      mirror_ ^= kLast;
    } while (extent.count > 0);
    finish_copies();
    walk.end(dS_);
    put_du();
  }

 private:
  /// The replay wants the first chunks first, so those go to the slots that were emptied first:
  /// each segment lies the other way round from the one before.
  WKVLAB_DEVICE Slot& slot_of(int c) const { return shared_.slots[c ^ mirror_]; }

  WKVLAB_DEVICE void replay(HeldStates<T, K>& states) const {
    Tile w[kLast];
    WKVLAB_UNROLL
    for (int c = 0; c < kLast; ++c) w[c] = traffic_.read_w(slot_of(c));
    Crossing<T, Slot> crossings[kLast];
    WKVLAB_UNROLL
    for (int c = 0; c < kLast; ++c) {
      Slot& slot = slot_of(c);
      DecaysToEnd decays;
      decays.multiply_up(DecayFactors(heads_.decay, w[c]).lambda);
      const Tile k = traffic_.template read<T>(slot.keys[Key::k]) * decays.to_end;
      crossings[c] = {.slot = &slot, .factors = decays.whole, .writers = {to_operand<T>(k)}};
    }
    states.template replay<Algebra>(crossings);
  }

  WKVLAB_DEVICE void cross(const Extent& extent, const Extent& next, int c,
                           const HeldStates<T, K>& states) {
    const DecayFactors factors(heads_.decay, traffic_.read_w(slot_of(c)));
    if (OneAnchor::suits(factors.log_lambda)) {
      cross_by<OneAnchor>(factors, extent, next, c, states);
    } else {
      cross_by<Tree>(factors, extent, next, c, states);
    }
  }

  template <class Anchors>
  WKVLAB_DEVICE void cross_by(const DecayFactors& factors, const Extent& extent, const Extent& next,
                              int c, const HeldStates<T, K>& states) {
    Slot& slot = slot_of(c);
    const ChunkSteps steps = extent.steps(c);
    const int own = traffic_.own_tile();
    Tile r = traffic_.template read<T>(slot.keys[Key::r]) * heads_.scale;
    Tile k = traffic_.template read<T>(slot.keys[Key::k]);
    Tile decayed[] = {r, k};
    const Anchors anchors(factors.lambda, decayed[Key::r], decayed[Key::k]);
    for_each_key<Algebra>(
        [&](Key key) { shared_.decayed[key].store(own, round_to<T>(decayed[key].at)); });
    shared_.found.put(traffic_, anchors.template scores<true>(r * k * u_), anchors.whole);
    sync_teams();

    const Values<T, 1> dY{{slot.dy.template load<Side::left, true>(own)}};
    dS_.share(shared_.dS[own]);
    traffic_.write_values(
        shared_.dv, Algebra::backward(SharedScores<K>(shared_.decayed, shared_.found), dS_, dY));
    if (c < kLast) exchange(extent, next, c + 1);
    sync_teams();

    traffic_.flush_values(shared_.dv, traffic_.op.dv, steps);
    Tile dr{};
    Tile dk{};
    Tile of_states{};
    Tile d_scores{};
    WKVLAB_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      const Operand<T> S = states.tile(j);
      const Operand<T> dS = shared_.dS[j].template load<Side::left>(own);
      const Operand<T> dy = slot.dy.template load<Side::right>(j);
      const Operand<T> v = slot.v.template load<Side::right>(j);
      multiply_add(dr, S, dy);
      multiply_add(dk, dS, v);
      multiply_add(of_states, S, dS);
      multiply_add(d_scores, dy, v);
    }
    const Tile d_log_lambda = anchors.differentiate(dr, dk, own_diagonal(of_states),
                                                    only_visible<Algebra>(d_scores, Key::r));
    r = traffic_.template read<T>(slot.keys[Key::r]) * heads_.scale;  // again, to spare registers
    k = traffic_.template read<T>(slot.keys[Key::k]);
    const Tile d_bonus = diagonal_by_column(d_scores);
    const Tile d_bonus_k = d_bonus * k;
    sync_wave();
    traffic_.template write<T>(slot.keys[Key::r], (dr + d_bonus_k * u_) * heads_.scale);
    traffic_.template write<T>(slot.keys[Key::k], dk + d_bonus * r * u_);
    traffic_.template write_dw<T>(slot.w, d_log_lambda * factors.slope);
    const Tile du = d_bonus_k * r;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) du_.at[band::own_row(e)] += du.at[e];
  }

  /// The block's part, in the slot that has the number of its row.
  WKVLAB_DEVICE void put_du() const {
    float* part = traffic_.op.du.part(traffic_.walk.row, traffic_.walk.head);
    WKVLAB_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float sum = sum_over_lanes(du_.at[i], 4);
      if (lane_index() % 4 == 0 && traffic_.own_channel(i) < heads_.K)
        part[traffic_.own_channel(i)] = sum;
    }
  }

  /// Each column filled with its element of the diagonal.
  static WKVLAB_DEVICE Tile diagonal_by_column(const Tile& x) {
    Tile filled;
    WKVLAB_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int e = i % 2 + i / 2 * 4;
      const int distance = 4 * (arch::row(0) ^ arch::column(i % 2));
      filled.at[e] = filled.at[e + 2] = shuffle_xor(x.at[i % 2 + i / 2 * 6], distance);
    }
    return filled;
  }

  /// Stores chunk c's gradients, and starts to fetch the chunk that takes its slot.
  WKVLAB_DEVICE void exchange(const Extent& extent, const Extent& next, int c) const {
    const Mover traffic = traffic_.anew();
    Slot& slot = slot_of(c);
    traffic.flush_keys(slot, extent.steps(c));
    const ChunkSteps steps = next.steps(kLast - c);
    traffic.fetch_v(slot.v, steps);
    traffic.fetch_keys(slot, steps);
    traffic.fetch_dy(slot.dy, steps);
  }

  const Mover traffic_;
  const Heads& heads_;
  Shared& shared_;
  const PerStep u_;
  State<T, K, 1, false> dS_;
  PerStep du_{};  ///< A row's four lanes each have a share.
  int mirror_ = 0;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
