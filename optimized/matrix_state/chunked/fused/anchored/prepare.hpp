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

/// Decays the wave's tiles of each key in kChunks slots, in place. Returns each one's whole decay.
/// No load can pass a store, so all loads come first.
template <int kChunks, class Algebra, class T, int K, int kSlabs, class Slot>
WKVLAB_DEVICE std::array<PerStep, kChunks> decay_in_place(
    const Traffic<Algebra, T, K, kSlabs>& traffic, Slot* slots, const PerStep& w_offset,
    int slab = 0) {
  Tile w[kChunks];
  Tile keys[kChunks][kKeys];
  traffic.format.visit([&]<class Element>(Element) {
    traffic.template read_w<Element>(slots, w, slab);
    WKVLAB_UNROLL
    for (int i = 0; i < kChunks * kKeys; ++i)
      keys[i / kKeys][i % kKeys] =
          traffic.template read<Element>(slots[i / kKeys].keys[i % kKeys], slab);
  });
  sync_wave();
  std::array<PerStep, kChunks> whole;
  WKVLAB_UNROLL
  for (int c = 0; c < kChunks; ++c) {
    if constexpr (kPieces<T> == 2) {
      // A NaN in w would reach the chunk's earlier steps through E. In k it spoils the same row of
      // the state, but only from its own step on.
      Tile& k = keys[c][Key::k];
      k = each([](float x, float key) { return __builtin_isnan(x) ? x : key; }, w[c], k);
      w[c] = each([](float x) { return __builtin_isnan(x) ? 0 : x; }, w[c]);
    }
    const Decays decays(traffic.sweep.heads, w[c], w_offset);
    for_each_key<Algebra>([&](Key key) {
      slots[c].keys[key].store(traffic.own_tile(slab),
                               round_to<T>(decays.apply(key, keys[c][key]).at));
    });
    whole[c] = decays.whole;
  }
  return whole;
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
