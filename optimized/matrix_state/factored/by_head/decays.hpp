// A chunk whose decay is one number for each head, or none.
#pragma once

#include "optimized/matrix_state/factored/factors.hpp"
#include "reference/wkv4/log_decay.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// log₂ of the decay from the chunk's start through each step.
struct HeadDecay : Steps {
  WKVLAB_DEVICE float whole() const { return at[kTile - 1]; }

  /// By one wave. Returns the log₂ λ of the lane's own step.
  WKVLAB_DEVICE float find(const Keys& keys, const Chunk& chunk, StepLoads loads) {
    const int t = own_step();
    const float w = keys.w_by_head.finish_load(loads.w);
    const float log = chunk.is_active(t) ? kLog2e * wkv4::log_decay(keys.heads.decay, w) : 0;
    const float own = log < kLeastLog ? kLeastLog : log;
    float through_own = own;
    float of_block = own;  // the sum over the aligned block of `half` steps that holds t
    WKVLAB_UNROLL
    for (int half = 1; half < kTile; half *= 2) {
      const float other = shuffle_xor(of_block, half);
      through_own += (t & half) != 0 ? other : 0;
      of_block += other;
    }
    put(through_own);
    return own;
  }
};

/// The products of a chunk's keys with each other, as they lie in memory: element (t, s) is the
/// reader of step t times the k of step s. The squared norms are on the diagonals.
template <class Algebra, int N>
struct Products {
  Tile with_k[kReaders<Algebra>] = {};
  Tile qq{};

  WKVLAB_DEVICE Products(Rows<N>& q, Rows<N>& k) {
    WKVLAB_UNROLL
    for (int c = 0; c < N / kTile; ++c) {
      const auto queries = q.template tile<Side::left>(c);
      const auto keys = k.template tile<Side::right>(c);
      multiply_add(with_k[kQ], queries, keys);
      if constexpr (Algebra::kHasRankOne) {
        // Loading a tile again for the other side is cheaper than rearranging its registers.
        multiply_add(with_k[kA], k.template tile<Side::left>(c), keys);
        multiply_add(qq, queries, q.template tile<Side::right>(c));
      }
    }
  }

  WKVLAB_DEVICE auto squares() const {
    return [this](Reader key, Steps& to) {
      key == kQ ? to.put_diagonal(qq) : to.put_diagonal(with_k[kReaders<Algebra> - 1]);
    };
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
