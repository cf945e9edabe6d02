// The state as a fused kernel's waves carry it: each has all channels of its own values.
#pragma once

#include "optimized/matrix_state/chunked/fused/table.hpp"
#include "optimized/matrix_state/chunked/sweep/state.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// With kDecaysApart the kernel calls `cross` itself, and the algebra's `decay` does nothing.
template <class T, int K, int kSlabs, bool kDecaysApart>
class State : public WaveState<T, K, kSlabs> {
 public:
  /// Decays it by a chunk's `factors`, which are in the order of the channels.
  WKVLAB_DEVICE void cross(const float* factors) {
    WKVLAB_UNROLL
    for (int c = 0; c < K / kTile; ++c) {
      const auto run =
          load_pack<4>(factors + (c / 2 * kBand + band::channel(c % 2, arch::column(0))));
      WKVLAB_UNROLL
      for (Tile& tile : this->tiles_[c]) {
        WKVLAB_UNROLL
        for (int e = 0; e < arch::kElements; ++e) tile.at[e] *= run.at[e % 2 + e / 4 * 2];
      }
    }
  }

  WKVLAB_DEVICE void decay(const auto& chunk) {
    if (!kDecaysApart) cross(chunk.prepared.decay);
  }

  /// Rounds it into a table that is laid out like a decayed key, for the waves that own channels.
  WKVLAB_DEVICE void share(Table<T, K>& table) const {
    static_assert(kSlabs == 1);
    WKVLAB_UNROLL
    for (int c = 0; c < K / kTile; ++c) table.put(c, round_to<T>(this->tiles_[c][0].at));
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
