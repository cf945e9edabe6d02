// The whole backward pass in one kernel, for an op with the rank-one term. It reads each input
// once, and dS and dz never leave the multiprocessor. A segment is prepared as in the sweep, and
// its states are replayed. Then for each chunk, last to first, with a barrier after each of the
// first two lines, a wave takes
//
//   its values     shares dS, carries it back through the chunk, and finds dz and dv
//   its channels   multiplies S and dS by the chunk's values, and finds one gradient of the scores
//   its channels   adds the chunk's own pairs of steps, and finishes the gradients of the keys and
//   w
//
// Where a multiprocessor holds too few waves to keep busy, a second team takes the last two lines.
#pragma once

#include "optimized/matrix_state/chunked/fused/anchored/gradients.hpp"
#include "optimized/matrix_state/chunked/fused/held_states.hpp"
#include "optimized/matrix_state/chunked/fused/state.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// Keys and values are both padded with zeros to K.
template <class Algebra, class T, int K, int kTeams>
class AnchoredBackward {
  using Mover = Traffic<Algebra, T, K, 1>;
  static constexpr int kTiles = K / kTile;
  static constexpr int kLast = kSegmentChunks - 1;

  struct Slot {
    Table<T, K> keys[kKeys];  ///< Their gradients take their place, and so does that of w.
    DecayTable<K> w;
    Table<T, K> v, dy;
    FeedbackTiles<T, K> z;
    Scored<T, K> scored;

    /// Tile j of V or Z, with a row for each step or for each column.
    template <bool kByColumn>
    WKVLAB_DEVICE Operand<T> values(Value value, int j) {
      if (value == Value::Z) return z.template tile<Side::right, !kByColumn>(j);
      return v.template load<Side::right, kByColumn>(j);
    }
  };

 public:
  using Op = PlainArrays<Algebra>;
  static constexpr int kThreads = kTeams * Mover::kTeamThreads;
  static constexpr int kResident = K * kPieces<T> == 64 ? 2 : 1;

  struct Shared {
    Slot slots[kSegmentChunks];
    // These are of the chunk at hand.
    Table<T, K> dS[kTiles];  ///< For each 16 values.
    Table<Bfloat16, K> dv;
    FeedbackTiles<T, K> dz;
    SharedTiles<T, kTile> d_scores[kKeys];
  };

  WKVLAB_DEVICE AnchoredBackward(const Sweep& sweep, const Op& op, Shared& shared)
      : traffic_(sweep, op), shared_(shared), w_offset_(traffic_.per_channel(op.w_offset)) {}

  WKVLAB_DEVICE void run() {
    if (traffic_.walk.is_idle()) return;
    if constexpr (kTeams == 1) {
      run_as<true, true>();
    } else if (traffic_.walk.wave < Mover::kTeamWaves) {
      run_as<true, false>();
    } else {
      run_as<false, true>();
    }
  }

 private:
  /// Each team has a loop of its own, so that neither keeps the other's registers.
  template <bool kOwnsValues, bool kOwnsChannels>
  WKVLAB_DEVICE void run_as() {
    const auto& walk = traffic_.walk;
    State<T, K, 1, true> dS;
    if constexpr (kOwnsValues) walk.begin(dS);
    Extent extent{.first_chunk = walk.rounds * kSegmentChunks};  // the first round only fetches
    WKVLAB_NO_UNROLL
    do {
      HeldStates<T, K> states;
      if constexpr (kOwnsChannels) states.fetch(traffic_, extent);
      const Extent next = decay_keys<kOwnsValues, kOwnsChannels>(extent);
      if (kOwnsValues && extent.has(walk.wave)) {
        Slot& slot = shared_.slots[walk.wave];
        score_chunk<Algebra>(slot.keys, slot.scored);
      }
      if (kOwnsChannels && extent.count > 0) replay(states);
      sync_teams();
      WKVLAB_NO_UNROLL
      for (int c = kLast;; --c) {
        const bool exists = c >= 0 && extent.has(c);
        if (kOwnsValues && exists) carry_back(shared_.slots[c], dS);
        if (c < 0) finish_copies();
        sync_teams();
        if (kOwnsValues && c < kLast) exchange(extent, next, c + 1);
        if (c < 0) break;
        if (exists) {
          if (kOwnsValues) traffic_.flush_values(shared_.dv, traffic_.op.dv, extent.steps(c));
          if constexpr (kOwnsChannels) {
            if (c == 0) states.put_in_order();
            find_key_gradients(shared_.slots[c], states);
          } else {
            find_score_gradient(shared_.slots[c]);
            sync_teams();
          }
        }
        if constexpr (kOwnsChannels) {
          states.drop();
          if (c == kLast) states.fetch(traffic_, extent);
        }
      }
      extent = next;
    } while (extent.count > 0);
    finish_copies();
    if constexpr (kOwnsValues) walk.end(dS);
  }

  WKVLAB_DEVICE PerStep whole_decay(const Slot& slot) const {
    return {
        {slot.scored.decay[traffic_.own_channel(0)], slot.scored.decay[traffic_.own_channel(1)]}};
  }

  /// Returns the next extent, whose mask is read while the last chunk arrives.
  template <bool kOwnsValues, bool kOwnsChannels>
  WKVLAB_DEVICE Extent decay_keys(const Extent& extent) const {
    constexpr int kEach = 2 / kTeams;
    constexpr int kTogether = K == 64 ? kEach : 1;  // as registers allow
    Extent next;
    WKVLAB_NO_UNROLL
    for (int c = kLast; c > 0; c -= 2) {
      WKVLAB_UNROLL
      for (int first = 0; first < kEach && extent.count > 0; first += kTogether) {
        Slot* slots = shared_.slots + (kOwnsChannels ? c - 1 : c) + first;
        const auto whole = decay_in_place<kTogether>(traffic_, slots, w_offset_);
        WKVLAB_UNROLL
        for (int i = 0; i < 2 * kTogether; ++i) {
          store_if(lane_index() % 4 == 0, &slots[i / 2].scored.decay[traffic_.own_channel(i % 2)],
                   whole[i / 2].at[i % 2]);
        }
      }
      if (c == kLast) {
        next = traffic_.extent_from(extent.first_chunk - kSegmentChunks);
        finish_copies();
        if (kOwnsValues && extent.count > 0) {
          traffic_.split_values(shared_.slots, &Slot::v, traffic_.op.v);
          traffic_.split_values(shared_.slots, &Slot::dy, traffic_.op.y);
        }
      }
      sync_teams();
    }
    return next;
  }

  WKVLAB_DEVICE void replay(HeldStates<T, K>& states) const {
    Crossing<T, Slot> crossings[kLast];
    WKVLAB_UNROLL
    for (int c = 0; c < kLast; ++c) {
      Slot& slot = shared_.slots[c];
      crossings[c] = {.slot = &slot, .factors = whole_decay(slot)};
      WKVLAB_UNROLL
      for (int m = 0; m < 2; ++m)
        crossings[c].writers[m] =
            slot.keys[writer(m)].template load<Side::left>(traffic_.own_tile());
    }
    states.template replay<Algebra>(crossings);
  }

  WKVLAB_DEVICE void carry_back(Slot& slot, State<T, K, 1, true>& dS) const {
    const int own = traffic_.own_tile();
    const Values<T, 1> dY{{slot.dy.template load<Side::left, true>(own)}};
    dS.share(shared_.dS[own]);
    const auto keep = [&](int /*slab*/, const RoundedTile<T>& dz) { shared_.dz.put(own, dz); };
    Tables<T, K> tables(slot);
    const ChunkScores<Algebra, T, Tables<T, K>, decltype(keep)> scores{tables, keep};
    const Sums<1> dV = Algebra::backward(scores, dS, dY);
    dS.cross(tables.decay);
    traffic_.write_values(shared_.dv, dV);
  }

  static WKVLAB_DEVICE Operand<T> either(bool second, const Operand<T>& x, const Operand<T>& y) {
    Operand<T> chosen;
    WKVLAB_UNROLL
    for (int i = 0; i < 4 * kPieces<T>; ++i) {
      const std::uint32_t of_x = x.piece[i / 4].at[i % 4];
      const std::uint32_t of_y = y.piece[i / 4].at[i % 4];
      chosen.piece[i / 4].at[i % 4] = second ? +of_y : +of_x;
    }
    return chosen;
  }

  WKVLAB_DEVICE bool scores_a() const { return traffic_.own_tile() % 2 == 1; }
  WKVLAB_DEVICE bool scores_b() const { return traffic_.own_tile() / 2 % 2 == 1; }

  WKVLAB_DEVICE void put_score_gradient(const Tile& sum) const {
    const int own = traffic_.own_tile();
    const Tile visible = only_where(sum, [&](int t, int s) { return s + own % 2 <= t; });
    if (own < kKeys) shared_.d_scores[own].put(0, round_to<T>(visible.at));
  }

  /// For a team that would otherwise wait.
  WKVLAB_DEVICE void find_score_gradient(Slot& slot) const {
    Operand<T> read[kTiles];
    Operand<T> written[kTiles];
    const auto fill = [](Operand<T>(&tiles)[kTiles], auto tile) {
      WKVLAB_UNROLL
      for (int j = 0; j < kTiles; ++j) tiles[j] = tile(j);
    };
    if (scores_a()) {
      fill(read, [&](int j) { return shared_.dz.template transposed_tile<Side::left>(j); });
    } else {
      fill(read, [&](int j) { return slot.dy.template load<Side::left>(j); });
    }
    if (scores_b()) {
      fill(written, [&](int j) { return slot.template values<false>(Value::Z, j); });
    } else {
      fill(written, [&](int j) { return slot.template values<false>(Value::V, j); });
    }
    Tile sums[2] = {};
    WKVLAB_UNROLL
    for (int j = 0; j < kTiles; ++j) multiply_add(sums[j % 2], read[j], written[j]);
    put_score_gradient(sums[0] + sums[1]);
  }

  /// It has one barrier.
  WKVLAB_DEVICE void find_key_gradients(Slot& slot, const HeldStates<T, K>& states) const {
    const int own = traffic_.own_tile();
    KeyGradientTiles<Algebra, T> gradients;
    Tile d_score{};
    WKVLAB_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      Operand<T> values[kKeys];
      values[Value::dY] = slot.dy.template load<Side::right>(j);
      values[Value::dZ] = shared_.dz.template transposed_tile<Side::right>(j);
      values[Value::V] = slot.template values<false>(Value::V, j);
      values[Value::Z] = slot.template values<false>(Value::Z, j);
      gradients.add_states(states.tile(j), shared_.dS[j].template load<Side::left>(own), values);
      if constexpr (kTeams == 1) {
        multiply_add(d_score, either(scores_a(), values[Value::dY], values[Value::dZ]),
                     either(scores_b(), values[Value::V], values[Value::Z]));
      }
    }
    if constexpr (kTeams == 1) put_score_gradient(d_score);
    const Tile w = traffic_.read_w(slot);
    sync_teams();

    Operand<T> keys[kKeys];
    for_each_key<Algebra>(
        [&](Key key) { keys[key] = slot.keys[key].template load<Side::left>(own); });
    const Decays decays(traffic_.sweep.heads, w, w_offset_);
    const Tile dw = gradients.finish(keys, decays.whole, shared_.d_scores) * decays.slope;
    sync_wave();
    traffic_.format.visit([&]<class Element>(Element) {
      for_each_key<Algebra>([&](Key key) {
        traffic_.template write<Element>(slot.keys[key], decays.apply(key, gradients.of(key)));
      });
      traffic_.template write_dw<Element>(slot.w, dw);
    });
  }

  /// Stores chunk c's gradients, and starts to fetch the chunk that takes its slot.
  WKVLAB_DEVICE void exchange(const Extent& extent, const Extent& next, int c) const {
    const Mover traffic = traffic_.anew();
    Slot& slot = shared_.slots[c];
    traffic.flush_keys(slot, extent.steps(c));
    const ChunkSteps steps = next.steps(c);
    traffic.fetch_v(slot.v, steps);
    const Feedback<T> kept = traffic.walk.feedback(steps.chunk);
    constexpr int kBandPacks = sizeof(FeedbackTiles<T, kBand>) / sizeof(Words);
    WKVLAB_UNROLL
    for (int p = 0; p < kPieces<T>; ++p) {
      const int i = thread_index() + p * Mover::kTeamThreads;
      start_copy(reinterpret_cast<Words*>(&slot.z) + i,
                 reinterpret_cast<const Words*>(kept.all + kept.offset) + i,
                 next.has(c) & (i < kept.count * kBandPacks));
    }
    traffic.fetch_keys(slot, steps);
    traffic.fetch_dy(slot.dy, steps);
  }

  const Mover traffic_;
  Shared& shared_;
  const PerStep w_offset_;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
