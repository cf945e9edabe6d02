// The steps of wkv4 and channel_mix, one channel in each lane.
#pragma once

#include "optimized/simd/vector/exp.hpp"

namespace wkvlab::simd::WKVLAB_SIMD_SET {

template <class T>
void gate(Index width, const T* r, T* v) {
  for_each_sigmoid(width, r, [&](Index j, Batch<T> gate, Batch<T> /*slope*/) WKVLAB_INLINE {
    store(v + j, gate * load(v + j));
  });
}

template <class T>
void gate_gradient(Index width, const T* dy, T* r, T* v) {
  for_each_sigmoid(width, r, [&](Index j, Batch<T> gate, Batch<T> slope) WKVLAB_INLINE {
    store(r + j, slope * load(v + j) * load(dy + j));
    store(v + j, gate * load(dy + j));
  });
}

/// e^x and e^0, each divided by the larger. One of them is 1, so they take one exponential.
template <class T>
struct Balance {
  WKVLAB_INLINE explicit Balance(Batch<T> x) : old_leads(x > Batch<T>(T(0))) {
    const Batch<T> one(T(1));
    const Batch<T> smaller = exponential(-xsimd::abs(x));
    of_old = xsimd::select(old_leads, one, smaller);
    of_new = xsimd::select(old_leads, smaller, one);
  }

  xsimd::batch_bool<T, Architecture> old_leads;
  Batch<T> of_old, of_new;
};

/// One step of wkv4, in the names of its reference.
template <class T>
struct AverageStep {
  WKVLAB_INLINE AverageStep(const Average<T>& x, const T* state, Index width, Index t, Index j)
      : k(load(x.k + t * width + j)),
        v(load(x.v + t * width + j)),
        n(load(state + kNumerator * width + j)),
        d(load(state + kDenominator * width + j)),
        anchor(load(state + kAnchor * width + j)),
        age(load(state + kAge * width + j)),
        lead(multiply_add(age, load(x.log_lambda + j), anchor - k)),
        update(lead + load(x.log_lambda + j)) {
    const Balance<T> read(lead - load(x.u + j));
    const Batch<T> share = Batch<T>(T(1)) / multiply_add(read.of_old, d, read.of_new);
    past = read.of_old * share;
    present = read.of_new * share;
    y = multiply_add(past, n, present * v);
  }

  Batch<T> k, v, n, d, anchor, age;
  Batch<T> lead;  ///< p − k
  Balance<T> update;
  Batch<T> past, present, y;
};

template <class T>
void average(Extent extent, const Average<T>& x, T* states, Index state_stride, T* y) {
  const Index width = extent.width;
  const Batch<T> zero(T(0));
  for (Index t = 0; t < extent.steps; ++t, states += state_stride) {
    T* next = states + state_stride;
    for (Index j = 0; j < width; j += kLanes<T>) {
      const AverageStep<T> s(x, states, width, t, j);
      const auto& [old_leads, kept, added] = s.update;
      store(y + t * width + j, s.y);
      store(next + kNumerator * width + j, multiply_add(kept, s.n, added * s.v));
      store(next + kDenominator * width + j, multiply_add(kept, s.d, added));
      store(next + kAnchor * width + j, xsimd::select(old_leads, s.anchor, s.k));
      store(next + kAge * width + j, xsimd::select(old_leads, s.age + Batch<T>(T(1)), zero));
    }
  }
}

template <class T>
void average_gradient(Extent extent, const Average<T>& x, const T* states, const T* dy,
                      const AverageGradients<T>& d) {
  const Index width = extent.width;
  const Batch<T> zero(T(0));
  const auto add = [](T* sum, Batch<T> term) WKVLAB_INLINE { store(sum, load(sum) + term); };
  for (Index t = extent.steps - 1; t >= 0; --t) {
    for (Index j = 0; j < width; j += kLanes<T>) {
      const AverageStep<T> s(x, states + t * kAverageRows * width, width, t, j);
      const auto& [old_leads, kept, added] = s.update;
      const Batch<T> dn = load(d.state + j);
      const Batch<T> dd = load(d.state + width + j);
      const Batch<T> d_max = load(d.state + 2 * width + j);

      // The side that lost the max moves its own term. The winner gets the rest of d_max.
      const Batch<T> d_kept = multiply_add(dn, s.n, dd * s.d);
      const Batch<T> d_loser =
          xsimd::select(old_leads, added * multiply_add(dn, s.v, dd), kept * d_kept);
      const Batch<T> dk = xsimd::select(old_leads, d_loser, d_max - d_loser);
      const Batch<T> dp = xsimd::select(old_leads, d_max - d_loser, d_loser);
      add(d.log_lambda + j, dp);
      if (d.lambda_at_zero != nullptr) {
        const Batch<T> factor = xsimd::select(old_leads, dp, d_kept);
        const Batch<T> exponent = xsimd::select(old_leads, -load(x.log_lambda + j), s.lead);
        add(d.lambda_at_zero + j,
            xsimd::select(factor == zero, zero, exponential(exponent) * factor));
      }

      const Batch<T> dy_past = load(dy + t * width + j) * s.past;
      const Batch<T> d_bonus = dy_past * s.present * multiply_subtract(s.v, s.d, s.n);
      add(d.u + j, d_bonus);
      store(d.k + t * width + j, dk + d_bonus);
      store(d.v + t * width + j, multiply_add(load(dy + t * width + j), s.present, added * dn));
      store(d.state + j, multiply_add(kept, dn, dy_past));
      store(d.state + width + j, multiply_subtract(kept, dd, dy_past * s.y));
      store(d.state + 2 * width + j, dp - d_bonus);
    }
  }
}

}  // namespace wkvlab::simd::WKVLAB_SIMD_SET
