// What passes between the steps of one chunk, and its gradient. Decays are only ever multiplied, so
// λ = 0 is no special case; and no step touches a later one, even to multiply it by zero.
#pragma once

#include "optimized/simd/vector/batch.hpp"

namespace wkvlab::simd::WKVLAB_SIMD_SET {

/// Writes the sums of the lanes of kCount vectors.
template <int kCount, class T>
WKVLAB_INLINE inline void store_lane_sums(T* to, Batch<T>* rows) {
  constexpr int kSize = kLanes<T>;
  store(to, lane_sums<(kCount < kSize ? kCount : kSize)>(rows));
  if constexpr (kCount > kSize) store_lane_sums<kCount - kSize>(to + kSize, rows + kSize);
}

template <class T, int kWriters>
void scores_of(Extent extent, Writers<T> writers, const T* q, Reads reads, const T* u, T* decayed,
               Triangle<T>* scores) {
  const Index width = extent.width;
  const Index size = extent.steps * width;
  unroll<kChunk>([&](auto t) WKVLAB_INLINE {
    if (t >= extent.steps) return;
    std::array<Group<T, t + 1>, kWriters> sums;
    unroll<kWriters>([&](auto i) WKVLAB_INLINE {
      unroll<t + 1>([&](auto s) WKVLAB_INLINE { sums[i][s] = Batch<T>(T(0)); });
    });
    for (Index own = t * width; own < (t + 1) * width; own += kLanes<T>) {
      Index at = own;
      const auto meet = [&](int s, Batch<T> reader) WKVLAB_INLINE {
        unroll<kWriters>([&](auto i) WKVLAB_INLINE {
          sums[i][s] = multiply_add(reader, load(writers.keys + i * size + at), sums[i][s]);
        });
      };
      Batch<T> reader = load(q + at);
      if (reads == Reads::after) {
        meet(t, reader);
        reader *= load(writers.lambda + at);
      } else if (u != nullptr) {
        meet(t, reader * load(u + own - t * width));
      }
      unroll<t>([&](auto back) WKVLAB_INLINE {
        step(at, -width);
        meet(t - 1 - back, reader);
        reader *= load(writers.lambda + at);
      });
      store(decayed + own, reader);
    }
    unroll<kWriters>(
        [&](auto i) WKVLAB_INLINE { store_lane_sums<t + 1>(scores[i][t].data(), sums[i].data()); });
  });
}

template <class T>
void scores(Extent extent, Writers<T> writers, const T* q, Reads reads, const T* u, T* decayed,
            Triangle<T>* scores) {
  const auto run = writers.count == 1 ? scores_of<T, 1> : scores_of<T, 2>;
  run(extent, writers, q, reads, u, decayed, scores);
}

template <class T>
void dots(Extent extent, const T* x, const T* y, Triangle<T>& dots) {
  const Index width = extent.width;
  unroll<kChunk>([&](auto t) WKVLAB_INLINE {
    if (t >= extent.steps) return;
    std::array<Batch<T>, t + 1> sums;
    unroll<t + 1>([&](auto s) WKVLAB_INLINE { sums[s] = Batch<T>(T(0)); });
    for (Index j = 0; j < width; j += kLanes<T>) {
      unroll<t + 1>([&](auto s) WKVLAB_INLINE {
        sums[s] = multiply_add(load(x + t * width + j), load(y + s * width + j), sums[s]);
      });
    }
    store_lane_sums<t + 1>(dots[t].data(), sums.data());
  });
}

template <class T>
void decay_to_end(Extent extent, const T* k, const T* lambda, T* decayed) {
  in_groups<T>(extent.width, [&](Index j, auto count) WKVLAB_INLINE {
    Group<T, count> later;
    unroll<count>([&](auto n) WKVLAB_INLINE { later[n] = Batch<T>(T(1)); });
    for (Index at = (extent.steps - 1) * extent.width + j; at >= 0; at -= extent.width) {
      unroll<count>([&](auto n) WKVLAB_INLINE {
        store(decayed + at + n * kLanes<T>, later[n] * load(k + at + n * kLanes<T>));
        later[n] *= load(lambda + at + n * kLanes<T>);
      });
    }
  });
}

template <class T>
void add_triangle(Extent extent, const Triangle<T>& L, Part part, const T* x, T* y) {
  // With the steps in reverse order, a transposed triangle is a lower one again.
  const Index last = extent.steps - 1;
  Triangle<T> reversed;
  for (Index t = 0; part.transposed && t <= last; ++t) {
    for (Index s = 0; s <= t; ++s) reversed[t][s] = L[last - s][last - t];
  }
  const Triangle<T>& weights = part.transposed ? reversed : L;
  const Index first = part.transposed ? last * extent.width : 0;
  const Index stride = part.transposed ? -extent.width : extent.width;

  in_groups<T>(extent.width, [&](Index j, auto count) WKVLAB_INLINE {
    T* target = y + first + j;
    unroll<kChunk>([&](auto t) WKVLAB_INLINE {
      if (t > last) return;
      Group<T, count> sums;
      unroll<count>([&](auto n) WKVLAB_INLINE { sums[n] = load(target + n * kLanes<T>); });
      const T* source = x + first + j;
      unroll<t + 1>([&](auto s) WKVLAB_INLINE {
        if (s == t && !part.diagonal) return;
        unroll<count>([&](auto n) WKVLAB_INLINE {
          sums[n] = multiply_add(Batch<T>(weights[t][s]), load(source + n * kLanes<T>), sums[n]);
        });
        step(source, stride);
      });
      unroll<count>([&](auto n) WKVLAB_INLINE { store(target + n * kLanes<T>, sums[n]); });
      step(target, stride);
    });
  });
}

// Both gradients below find dλ[s] as Σᵥ dS ⊙ S directly, with the sum over v already taken: the
// product of what reaches step s from the later steps, and what the earlier steps left there.

template <class T>
void decay_to_end_gradient(Extent extent, Writers<T> writers, const T* d_whole, Writers<T> d) {
  const Index size = extent.steps * extent.width;
  for (Index j = 0; j < extent.width; j += kLanes<T>) {
    std::array<Batch<T>, kChunk> later;
    later[extent.steps - 1] = Batch<T>(T(1));
    for (Index s = extent.steps - 1; s > 0; --s) {
      later[s - 1] = later[s] * load(writers.lambda + s * extent.width + j);
    }
    Batch<T> held = load(d_whole + j);
    for (Index s = 0, at = j; s < extent.steps; ++s, at += extent.width) {
      store(d.lambda + at, later[s] * held);
      held *= load(writers.lambda + at);
      for (int i = 0; i < writers.count; ++i) {
        const Batch<T> d_decayed = load(d.keys + i * size + at);
        held = multiply_add(load(writers.keys + i * size + at), d_decayed, held);
        store(d.keys + i * size + at, later[s] * d_decayed);
      }
    }
  }
}

template <class T, int kWriters>
void scores_gradient_of(Extent extent, Writers<T> writers, const T* q, Reads reads,
                        const Triangle<T>* d_scores, T* d_q, Writers<T> d) {
  const Index width = extent.width;
  const Index size = extent.steps * width;
  const Index lag = reads == Reads::after ? 1 : 0;
  for (Index j = 0; j < width; j += kLanes<T>) {
    std::array<std::array<Batch<T>, kChunk>, kChunk> readers;  // q[t], carried back to step s
    std::array<Batch<T>, kChunk> held{};  // the state before step s, times the gradient of read t
    unroll<kChunk>([&](auto t) WKVLAB_INLINE {
      if (t >= extent.steps) return;
      held[t] = load(d_q + t * width + j);
      Batch<T> reader = load(q + t * width + j);
      readers[t][t] = reader;
      if (reads == Reads::after) reader *= load(writers.lambda + t * width + j);
      unroll<t>([&](auto back) WKVLAB_INLINE {
        readers[t - 1 - back][t] = reader;
        reader *= load(writers.lambda + (t - 1 - back) * width + j);
      });
    });

    for (Index s = 0, at = j; s + 1 < extent.steps + lag; ++s, at += width) {
      const Batch<T> lambda = load(writers.lambda + at);
      Batch<T> d_lambda = load(d.lambda + at);
      std::array<Batch<T>, kWriters> d_keys;
      unroll<kWriters>([&](auto i) WKVLAB_INLINE { d_keys[i] = load(d.keys + i * size + at); });
      unroll<kChunk>([&](auto t) WKVLAB_INLINE {
        if (t + lag <= s || t >= extent.steps) return;
        d_lambda = multiply_add(readers[s][t], held[t], d_lambda);
        held[t] *= lambda;
        unroll<kWriters>([&](auto i) WKVLAB_INLINE {
          const Batch<T> d_score(d_scores[i][t][s]);
          d_keys[i] = multiply_add(readers[s][t], d_score, d_keys[i]);
          held[t] = multiply_add(load(writers.keys + i * size + at), d_score, held[t]);
        });
      });
      store(d.lambda + at, d_lambda);
      unroll<kWriters>([&](auto i) WKVLAB_INLINE { store(d.keys + i * size + at, d_keys[i]); });
    }

    unroll<kChunk>([&](auto t) WKVLAB_INLINE {
      if (t < extent.steps) store(d_q + t * width + j, held[t]);
    });
  }
}

template <class T>
void scores_gradient(Extent extent, Writers<T> writers, const T* q, Reads reads,
                     const Triangle<T>* d_scores, T* d_q, Writers<T> d) {
  const auto run = writers.count == 1 ? scores_gradient_of<T, 1> : scores_gradient_of<T, 2>;
  run(extent, writers, q, reads, d_scores, d_q, d);
}

}  // namespace wkvlab::simd::WKVLAB_SIMD_SET
