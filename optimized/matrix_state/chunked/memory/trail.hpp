// Where a sweep's Trail lies. Both parts are kept just as their readers want them, so nothing is
// shuffled at either end, and both are padded to whole bands.
#pragma once

#include "optimized/matrix_state/chunked/memory/values.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// Where a head's part of a slot starts. A kernel that fetches ahead also asks for slots beyond its
/// sequence, and reads nothing there. Their numbers can be huge, so the product is left to wrap.
WKVLAB_DEVICE Index offset_of_head(const Heads& heads, Index slot, Index head, int size) {
  return static_cast<Index>((static_cast<std::uint64_t>(slot) * heads.H + head) * size);
}

/// One head's state, as the lanes hold the tiles of Sᵀ.
template <class T>
struct Checkpoint {
  RoundedTile<T>* tiles;
  int key_tiles;

  static WKVLAB_DEVICE Checkpoint of(const Trail& trail, const Heads& heads, Index slot,
                                     Index head) {
    const int key_tiles = 2 * heads.key_bands();
    const int words = key_tiles * 2 * heads.value_bands() * kWaveSize;
    return {
        reinterpret_cast<RoundedTile<T>*>(trail.states) + offset_of_head(heads, slot, head, words),
        key_tiles};
  }

  WKVLAB_DEVICE RoundedTile<T>& at(int key_tile, int value_tile) const {
    return tiles[(value_tile * key_tiles + key_tile) * kWaveSize + pinned_lane()];
  }
};

template <class T, int kColumns>
using FeedbackTiles = SharedTiles<T, kColumns, true>;

/// One chunk's z or dz, as an image of the tiles of its transpose in shared memory.
template <class T>
struct Feedback {
  FeedbackTiles<T, kBand>* all;
  Index offset;  ///< Of its first band.
  int count;

  static WKVLAB_DEVICE Feedback of(const Trail& trail, const Heads& heads, Index slot, Index head) {
    const int count = heads.value_bands();
    return {reinterpret_cast<FeedbackTiles<T, kBand>*>(trail.feedback),
            offset_of_head(heads, slot, head, count), count};
  }

  WKVLAB_DEVICE void put(unsigned value_tile, const RoundedTile<T>& x) const {
    if (static_cast<int>(value_tile / 2) < count)
      all[offset + value_tile / 2].put_by_lanes(value_tile % 2, x);
  }

  /// Starts copying the columns from `first` on; or zeros, for a chunk that does not exist.
  template <int kColumns>
  WKVLAB_DEVICE void copy_to(FeedbackTiles<T, kColumns>& tiles, int first, bool exists) const {
    constexpr int kBandWords = sizeof(FeedbackTiles<T, kBand>) / sizeof(Words);
    const Words* from =
        reinterpret_cast<const Words*>(all + offset + first / kBand) + pinned_lane();
    Words* to = reinterpret_cast<Words*>(&tiles) + pinned_lane();
    WKVLAB_UNROLL
    for (int i = 0; i < kColumns / kBand * kBandWords; i += kWaveSize)
      start_copy(to + i, from + i, exists && first / kBand + i / kBandWords < count);
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked
