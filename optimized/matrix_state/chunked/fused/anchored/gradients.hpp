// The gradients of 16 channels of one chunk's keys and w, by one wave. Each tile has a row for each
// channel and a column for each step, from the first product to the store.
//
// With E as in decays.hpp, log λ[j] is a factor of the state before the chunk, of each writer
// before step j, and inversely of each reader that comes before its decay. So its gradient is a
// running sum of each decayed key times that key's gradient. A pair of steps on the same side of j
// is in the sum twice, with opposite signs. Both terms multiply the same rounded numbers, so they
// cancel to the precision of float32.
#pragma once

#include "optimized/matrix_state/chunked/fused/anchored/prepare.hpp"
#include "optimized/matrix_state/chunked/fused/held_states.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

template <class Algebra, class T>
class KeyGradientTiles {
 public:
  /// Adds the share of 16 values. S is the state before the chunk, and dS that after it.
  WKVLAB_DEVICE void add_states(const Operand<T>& S, const Operand<T>& dS,
                                const Operand<T> (&values)[kKeys]) {
    Products with_state{of_, S, values};
    Products with_gradient{of_, dS, values};
    Algebra::reader_gradients(with_state);
    Algebra::writer_gradients(with_gradient);
    multiply_add(of_states_, S, dS);
  }

  /// Adds the chunk's own pairs of steps, and returns the gradient of log λ. `whole` is the chunk's
  /// decay, which S still lacks, and d_scores[n + 2m] is that of reader n against writer m.
  WKVLAB_DEVICE Tile finish(const Operand<T> (&keys)[kKeys], const PerStep& whole,
                            SharedTiles<T, kTile>* d_scores) {
    Tile wide[kKeys];
    for_each_key<Algebra>([&](Key key) {
      wide[key] = to_tile<T>(keys[key]);
      if (is_reader(key)) of_[key] = of_[key] * whole;
    });
    PerStep through_state = own_diagonal(of_states_) * whole;
    WKVLAB_UNROLL
    for (int i = 0; i < 2 * arch::kElements; ++i) {
      const Key key = reader(i / arch::kElements);
      const int e = i % arch::kElements;
      through_state.at[band::own_row(e)] += wide[key].at[e] * of_[key].at[e];
    }

    for_each_score<Algebra>([&](int n, int m) {
      auto& pairs = d_scores[n + 2 * m];
      multiply_add(of_[reader(n)], keys[writer(m)], pairs.template tile<Side::right>(0));
      multiply_add(of_[writer(m)], keys[reader(n)], pairs.template transposed_tile<Side::right>(0));
    });
    const auto share = [&](Key key) { return wide[key] * of_[key]; };
    const Tile of_a = share(Key::a);  // a comes before its own step's decay
    return sums_before(share(Key::k) + share(Key::b) - share(Key::r) - of_a, through_state) - of_a;
  }

  /// Of the decayed key.
  WKVLAB_DEVICE const Tile& of(Key key) const { return of_[key]; }

 private:
  /// For the algebra's `reader_gradients` and `writer_gradients`.
  struct Products {
    Tile* sums;
    const Operand<T>& state;
    const Operand<T>* values;

    WKVLAB_DEVICE void add_gradient(Key key, Value value) {
      multiply_add(sums[key], state, values[value]);
    }
  };

  Tile of_[kKeys] = {};
  Tile of_states_{};  ///< The product of S and dS, whose diagonal is wanted.
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
