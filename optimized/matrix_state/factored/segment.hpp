// The gradients of q, k, β and w. The sweeps have left S at the start of each segment of 64 steps,
// dS at its end, and e and de at every step, so segments do not depend on each other. A block takes
// one, and each wave one chunk of it.
//
// Let D be the gradient of what a reader x read: dy for q, and de for a. With the decays between
// the steps left out, the gradients of a reader at step t and of the writer at step s are
//
//   dx[t] = S D[t]  + Σ over the s that t sees of (D[t] · e[s]) b[s]
//   db[s] = dS e[s] + Σ over the t that see s of (D[t] · e[s]) x[t]
//
// Each term above is a path from one time to a later one. The gradient of log λ at a step is the
// sum of the paths that pass through that step's decay.
#pragma once

#include "optimized/gpu/bounds.hpp"
#include "optimized/matrix_state/factored/factors.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// x yᵀ, where one side has rows for each reader.
template <int N, int kCount>
WKVLAB_DEVICE void add_row_products(Tile (&sums)[kCount], Rows<N>* x, Rows<N>& y) {
  WKVLAB_UNROLL
  for (int c = 0; c < N / kTile; ++c) {
    const auto right = y.template tile<Side::right>(c);
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n)
      multiply_add(sums[n], x[n].template tile<Side::left>(c), right);
  }
}

template <int N, int kCount>
WKVLAB_DEVICE void add_row_products(Tile (&sums)[kCount], Rows<N>& x, Rows<N>* y) {
  WKVLAB_UNROLL
  for (int c = 0; c < N / kTile; ++c) {
    const auto left = x.template tile<Side::left>(c);
    WKVLAB_UNROLL
    for (int n = 0; n < kCount; ++n)
      multiply_add(sums[n], left, y[n].template tile<Side::right>(c));
  }
}

/// A block's segment, and the value head that it has in hand. It takes those of a group in turn.
template <int N>
struct SegmentPlace {
  const KeyGradients& pass;
  int wave;
  Chunk of_keys;  ///< The wave's own.
  Index slot;
  int chunks;       ///< How many exist.
  unsigned member;  ///< Of the group.

  WKVLAB_DEVICE int value_tiles() const {
    return 2 * ((static_cast<int>(pass.keys.heads.V) + kBand - 1) / kBand);
  }

  WKVLAB_DEVICE bool is_last_member() const { return member + 1 == pass.keys.heads.group; }

  /// Starts copying the wave's values to shared memory.
  template <int kCount>
  WKVLAB_DEVICE void start_values(const Head& head, Rows<N>& written,
                                  Rows<N> (&d_reads)[kCount]) const {
    const Chunk chunk = of_keys.at_head(head.h);
    start_loading(written, chunk, of_bfloat16(pass.written));
    start_loading(d_reads[kQ], chunk, pass.d_reads[kQ]);
    if constexpr (kCount > 1) start_loading(d_reads[kA], chunk, of_bfloat16(pass.d_reads[kA]));
  }

  WKVLAB_DEVICE Norms norms(const Head& head) const {
    if (!pass.keys.normalize || wave >= chunks) return {1, 1};
    return pass.norms.of(pass.keys.heads, slot, head.h, wave)[own_step()];
  }

  /// Adds the earlier members' gradient of q or k to these tiles of it. Returns whether that is the
  /// whole group's; if not, it is kept for the next member.
  template <int kCount>
  WKVLAB_DEVICE bool add_to_group(Reader key, int first_tile, Tile (&d)[kCount]) const {
    using Share = Pack<float, arch::kElements>;
    const Index rows = (Index{blockIdx.x} * kSegmentChunks + wave) * 2 + key;
    const auto so_far = [&](int c) -> Share& {
      const Index tile = rows * (N / kTile) + first_tile + c;
      return reinterpret_cast<Share*>(pass.group_sums)[tile * kWaveSize + pinned_lane()];
    };
    if (member > 0) {
      WKVLAB_UNROLL
      for (int c = 0; c < kCount; ++c) d[c] = d[c] + bits_as<Tile>(Share(so_far(c)));
    }
    if (is_last_member()) return true;
    WKVLAB_UNROLL
    for (int c = 0; c < kCount; ++c) so_far(c) = bits_as<Share>(d[c]);
    return false;
  }
};

template <class Gradients, int N>
__global__ void WKVLAB_LAUNCH_BOUNDS(kSegmentChunks* kWaveSize, Gradients::kFewestBlocks)
    factored_key_gradients(WKVLAB_BY_VALUE const KeyGradients pass) {
  if constexpr (arch::kHasMatrixCores) {
    const Heads& heads = pass.keys.heads;
    const unsigned key_heads = static_cast<unsigned>(heads.H) / heads.group;
    const unsigned key_head = blockIdx.x % key_heads;
    const Index slot = blockIdx.x / key_heads;
    const Segment segment = Segments{}.in_slot(heads.sequences, slot);
    if (segment.steps <= 0) return;
    const int wave = uniform_wave_index();
    const Index first = segment.first + Index{wave} * kTile;
    SegmentPlace<N> place{pass,
                          wave,
                          Chunk::at(heads.sequences, segment.sequence, 0, key_head, first),
                          slot,
                          static_cast<int>(ceil_div(segment.steps, kTile)),
                          0};
    Gradients gradients(place);
    WKVLAB_NO_UNROLL
    for (; place.member < heads.group; ++place.member) {
      gradients.run({segment.sequence, Index{key_head} * heads.group + place.member, key_head});
    }
  }
}

}  // namespace wkvlab::WKVLAB_TARGET::factored
