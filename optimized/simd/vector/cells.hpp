// What a step of the LSTM does besides its products, one unit in each lane.
#pragma once

#include "optimized/simd/vector/exp.hpp"

namespace wkvlab::simd::WKVLAB_SIMD_SET {

/// tanh(x) and its slope, from small = e^(−2|x|).
template <class T>
WKVLAB_INLINE inline Curve<T> tanh_from(Batch<T> x, Batch<T> small) {
  const auto constant = [](double value) WKVLAB_INLINE { return Batch<T>(static_cast<T>(value)); };
  const Batch<T> share = constant(1) / (constant(1) + small);
  const Batch<T> far = ((constant(1) - small) * share) | (x & constant(-0.0));

  // Near zero, 1 − small cancels. Below this bound the series is exact to the last place.
  const Batch<T> bound = constant(std::is_same_v<T, float> ? 1.0 / 4 : 1.0 / 32);
  const Batch<T> square = x * x;
  Batch<T> series = multiply_add(square, constant(62.0 / 2835), constant(-17.0 / 315));
  series = multiply_add(square, series, constant(2.0 / 15));
  series = multiply_add(square, series, constant(-1.0 / 3));
  const Batch<T> near = multiply_add(x * square, series, x);
  return {xsimd::select(xsimd::abs(x) < bound, near, far), constant(4) * small * share * share};
}

/// The gates of one vector of units, in the names of the reference.
template <class T>
struct Gates {
  WKVLAB_INLINE explicit Gates(const T* z) {
    Group<T, 4> x;
    Group<T, 4> small;
    unroll<4>([&](auto gate) WKVLAB_INLINE {
      x[gate] = load(z + gate * kMostLanes);
      small[gate] = xsimd::abs(x[gate]) * Batch<T>(T(gate == 2 ? -2 : -1));
    });
    exponentiate(small);
    i = sigmoid_from(x[0], small[0]);
    f = sigmoid_from(x[1], small[1]);
    g = tanh_from(x[2], small[2]);
    o = sigmoid_from(x[3], small[3]);
  }

  WKVLAB_INLINE Batch<T> next_c(Batch<T> c) const {
    return multiply_add(f.value, c, i.value * g.value);
  }

  Curve<T> i, f, g, o;
};

/// Calls use(j, tanh(c[j])) for each vector. This is a loop of its own because the processor does
/// not look far enough ahead to overlap two exponentials in a row with those of the next vector.
template <class T, class Use>
WKVLAB_INLINE inline void for_each_tanh(Index size, const T* c, Use use) {
  for_each_exponential<T>(
      size, [&](Index j) WKVLAB_INLINE { return xsimd::abs(load(c + j)) * Batch<T>(T(-2)); },
      [&](Index j, Batch<T> small) WKVLAB_INLINE { use(j, tanh_from(load(c + j), small)); });
}

/// Where unit j's input gate lies.
WKVLAB_INLINE inline Index gates_at(Index j) { return j + 3 * (j & -Index{kMostLanes}); }

template <class T>
void cell(Index units, const T* z, T* c, T* h) {
  for (Index j = 0; j < units; j += kLanes<T>) {
    const Gates<T> gates(z + gates_at(j));
    store(c + j, gates.next_c(load(c + j)));
    store(h + j, gates.o.value);
  }
  for_each_tanh(units, c, [&](Index j, const Curve<T>& tanh) WKVLAB_INLINE {
    store(h + j, load(h + j) * tanh.value);
  });
}

template <class T>
void cell_gradient(Index units, const T* z, const T* c, const CellGradients<T>& gradients) {
  const CellGradients<T> d = gradients;  // a copy, which no store can change
  // First d.z holds the slopes of c and h with respect to z, all but a factor of tanh(c).
  std::array<T, kMostUnits> next_c;
  std::array<T, kMostUnits> forget;
  std::array<T, kMostUnits> output;
  for (Index j = 0; j < units; j += kLanes<T>) {
    const Gates<T> gates(z + gates_at(j));
    const auto& [i, f, g, o] = gates;
    T* slopes = d.z + gates_at(j);
    store(slopes, g.value * i.slope);
    store(slopes + kMostLanes, load(c + j) * f.slope);
    store(slopes + 2 * Index{kMostLanes}, i.value * g.slope);
    store(slopes + 3 * Index{kMostLanes}, o.slope);
    store(next_c.data() + j, gates.next_c(load(c + j)));
    store(forget.data() + j, f.value);
    store(output.data() + j, o.value);
  }
  for_each_tanh(units, next_c.data(), [&](Index j, const Curve<T>& tanh) WKVLAB_INLINE {
    const Batch<T> dh = load(d.h + j) + load(d.y + j);
    const Batch<T> dc = multiply_add(dh * load(output.data() + j), tanh.slope, load(d.c + j));
    store(d.c + j, dc * load(forget.data() + j));
    unroll<4>([&](auto gate) WKVLAB_INLINE {
      const Index at = gates_at(j) + gate * kMostLanes;
      const Batch<T> dz = load(d.z + at) * (gate == 3 ? dh * tanh.value : dc);
      store(d.z + at, dz);
      store(d.bias + at, load(d.bias + at) + dz);
    });
  });
}

}  // namespace wkvlab::simd::WKVLAB_SIMD_SET
