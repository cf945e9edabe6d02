// The exponential, which is most of what a step costs apart from the state.
#pragma once

#include <numbers>

#include "optimized/simd/vector/batch.hpp"

namespace wkvlab::simd::WKVLAB_SIMD_SET {

template <std::size_t kCount>
WKVLAB_INLINE inline void exponentiate(Group<double, kCount>& x) {
  unroll<kCount>([&](auto i) WKVLAB_INLINE { x[i] = xsimd::exp(x[i]); });
}

/// e^x = 2^n e^r with |r| ≤ ½ ln 2. It is within 3 units in the last place, and rounds well near
/// x = 0, where a slow decay needs it to.
template <std::size_t kCount>
WKVLAB_INLINE inline void exponentiate(Group<float, kCount>& x) {
  using Floats = Batch<float>;
  using Register = Floats::register_type;
  using Bits [[gnu::vector_size(sizeof(Register))]] = std::uint32_t;
  const Floats least(-88.0F);  // 2^n is 0 here, and infinite at the other end
  const Floats most(89.0F);
  const Floats rounder(0x1.8p23F + 127);    // adding it leaves n's exponent field in the low bits
  constexpr double kLn2High = 0x1.62e4p-1;  // short enough that n times it is exact

  Group<float, kCount> power;
  Group<float, kCount> series;
  unroll<kCount>([&](auto i) WKVLAB_INLINE {
    x[i] = xsimd::select(x[i] < least, least, xsimd::select(x[i] > most, most, x[i]));
    power[i] = multiply_add(x[i], Floats(std::numbers::log2e_v<float>), rounder);
  });
  unroll<kCount>([&](auto i) WKVLAB_INLINE {
    const Floats n = power[i] - rounder;
    x[i] = multiply_add(n, Floats(static_cast<float>(-kLn2High)), x[i]);
    x[i] = multiply_add(n, Floats(static_cast<float>(kLn2High - std::numbers::ln2)), x[i]);
    series[i] = Floats(1.0F / 720);
  });
  const auto add_term = [&](float coefficient) WKVLAB_INLINE {
    unroll<kCount>([&](auto i) WKVLAB_INLINE {
      series[i] = multiply_add(series[i], x[i], Floats(coefficient));
    });
  };
  add_term(1.0F / 120);
  add_term(1.0F / 24);
  add_term(1.0F / 6);
  add_term(1.0F / 2);
  add_term(1);
  add_term(1);
  unroll<kCount>([&](auto i) WKVLAB_INLINE {
    const Bits exponent = reinterpret_cast<Bits>(Register(power[i])) << 23U;
    x[i] = series[i] * Floats(reinterpret_cast<Register>(exponent));
  });
}

template <class T>
WKVLAB_INLINE inline Batch<T> exponential(Batch<T> x) {
  Group<T, 1> group = {x};
  exponentiate(group);
  return group[0];
}

/// Calls use(at, e^argument(at)) for each vector of an array of `size` elements.
template <class T, class Argument, class Use>
WKVLAB_INLINE inline void for_each_exponential(Index size, Argument argument, Use use) {
  constexpr int kMost = std::is_same_v<T, float> ? kGroup : 1;
  in_groups<T, kMost>(size, [&](Index at, auto count) WKVLAB_INLINE {
    Group<T, count> group;
    unroll<count>([&](auto i) WKVLAB_INLINE { group[i] = argument(at + i * kLanes<T>); });
    exponentiate(group);
    unroll<count>([&](auto i) WKVLAB_INLINE { use(at + i * kLanes<T>, group[i]); });
  });
}

template <class T>
struct Curve {
  Batch<T> value, slope;
};

/// σ(x) and σ′(x), from small = e^−|x|. Neither tail overflows or cancels.
template <class T>
WKVLAB_INLINE inline Curve<T> sigmoid_from(Batch<T> x, Batch<T> small) {
  const Batch<T> upper = Batch<T>(T(1)) / (Batch<T>(T(1)) + small);
  const Batch<T> lower = small * upper;
  return {xsimd::select(x < Batch<T>(T(0)), lower, upper), lower * upper};
}

/// Calls use(at, σ(x[at]), σ′(x[at])) for each vector of an array.
template <class T, class Use>
WKVLAB_INLINE inline void for_each_sigmoid(Index size, const T* x, Use use) {
  for_each_exponential<T>(
      size, [&](Index at) WKVLAB_INLINE { return -xsimd::abs(load(x + at)); },
      [&](Index at, Batch<T> small) WKVLAB_INLINE {
        const Curve<T> sigmoid = sigmoid_from(load(x + at), small);
        use(at, sigmoid.value, sigmoid.slope);
      });
}

}  // namespace wkvlab::simd::WKVLAB_SIMD_SET
