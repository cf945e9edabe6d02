// What both passes do to a chunk's keys before a state meets them.
#pragma once

#include "optimized/matrix_state/chunked/fused/anchored/decays.hpp"
#include "optimized/matrix_state/chunked/fused/traffic.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

inline constexpr int kKeys = 4;

/// As in Prepared, but with the decays in the order of the channels.
template <class T, int K>
struct Scored {
  SharedTiles<T, kTile> scores[kKeys - 1];
  Inverse inverse;
  alignas(16) float decay[K];
};

/// What ChunkScores and WaveState take for a Prepared.
template <class T, int K>
struct Tables {
  WKVLAB_DEVICE explicit Tables(auto& slot)
      : keys(slot.keys),
        decay(slot.scored.decay),
        scores(slot.scored.scores),
        inverse(slot.scored.inverse) {}

  Table<T, K>* keys;
  const float* decay;
  SharedTiles<T, kTile>* scores;
  Inverse& inverse;
};

/// Decays one of the wave's tiles of each key, in place. Returns the whole chunk's decay.
template <class Algebra, class T, int K, int kSlabs, class Slot>
WKVLAB_DEVICE PerStep decay_in_place(const Traffic<Algebra, T, K, kSlabs>& traffic, Slot& slot,
                                     const PerStep& w_offset, int slab = 0) {
  Tile w[1];
  Tile keys[kKeys];
  traffic.format.visit([&]<class Element>(Element) {
    traffic.template read_w<Element>(&slot, w, slab);
    for_each_key<Algebra>(
        [&](Key key) { keys[key] = traffic.template read<Element>(slot.keys[key], slab); });
  });
  sync_wave();
  if constexpr (kPieces<T> == 2) {
    // A NaN in w would reach the chunk's earlier steps through E. In k it spoils the same row of
    // the state, but only from its own step on.
    Tile& k = keys[Key::k];
    k = each([](float x, float key) { return __builtin_isnan(x) ? x : key; }, w[0], k);
    w[0] = each([](float x) { return __builtin_isnan(x) ? 0 : x; }, w[0]);
  }
  const Decays decays(traffic.sweep.heads, w[0], w_offset);
  for_each_key<Algebra>([&](Key key) {
    slot.keys[key].store(traffic.own_tile(slab), round_to<T>(decays.apply(key, keys[key]).at));
  });
  return decays.whole;
}

/// By one wave, once all have decayed their channels.
template <class Algebra, class T, int K>
WKVLAB_DEVICE void score_chunk(Table<T, K> (&decayed)[kKeys], Scored<T, K>& scored) {
  Tile sums[2][2] = {};
  WKVLAB_UNROLL
  for (int j = 0; j < K / kTile; ++j) {
    Operand<T> keys[kKeys];
    for_each_key<Algebra>([&](Key key) {
      keys[key] = is_reader(key) ? decayed[key].template load<Side::left, true>(j)
                                 : decayed[key].template load<Side::right, true>(j);
    });
    for_each_score<Algebra>(
        [&](int n, int m) { multiply_add(sums[n][m], keys[reader(n)], keys[writer(m)]); });
  }
  for_each_score<Algebra>([&](int n, int m) {
    if (n + m == 2) return scored.inverse.find(sums[n][m]);
    scored.scores[n + 2 * m].put(0, round_to<T>(only_visible<Algebra>(sums[n][m], reader(n)).at));
  });
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
