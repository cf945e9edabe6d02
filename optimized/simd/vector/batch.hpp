// The vector type of the instruction set being compiled, and what xsimd 8 lacks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

// The linker keeps one copy of each inline function, and might keep the one with the widest
// instructions. A namespace for each instruction set keeps their copies of xsimd apart.
#define xsimd WKVLAB_XSIMD_NAMESPACE  // NOLINT(readability-identifier-naming)
#include <xsimd/xsimd.hpp>

#include "optimized/simd/routines.hpp"

#define WKVLAB_INLINE __attribute__((always_inline))

namespace wkvlab::simd::WKVLAB_SIMD_SET {

#if defined(__aarch64__)
using Architecture = xsimd::neon64;
inline constexpr int kRegisters = 32;
#elif defined(__AVX512F__)
using Architecture = xsimd::avx512f;
inline constexpr int kRegisters = 32;
#elif defined(__AVX2__) && defined(__FMA__)
using Architecture = xsimd::fma3<xsimd::avx2>;
inline constexpr int kRegisters = 16;
#else
using Architecture = xsimd::sse2;
inline constexpr int kRegisters = 16;
#endif

template <class T>
using Batch = xsimd::batch<T, Architecture>;

template <class T>
inline constexpr Index kLanes = Batch<T>::size;

template <class T>
WKVLAB_INLINE inline Batch<T> load(const T* from) {
  return Batch<T>::load_unaligned(from);
}

template <class T>
WKVLAB_INLINE inline void store(T* to, Batch<T> x) {
  x.store_unaligned(to);
}

/// x·y + z. For AVX-512, xsimd 8 would multiply and then add, at half the speed.
template <class T>
WKVLAB_INLINE inline Batch<T> multiply_add(Batch<T> x, Batch<T> y, Batch<T> z) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_fmadd_ps(x, y, z);
  } else {
    return _mm512_fmadd_pd(x, y, z);
  }
#else
  return xsimd::fma(x, y, z);
#endif
}

/// x·y − z.
template <class T>
WKVLAB_INLINE inline Batch<T> multiply_subtract(Batch<T> x, Batch<T> y, Batch<T> z) {
  return multiply_add(x, y, -z);
}

/// Moves to the next row, hiding the sum from the compiler. It would otherwise keep an offset for
/// every vector of a tile, more than there are registers for.
template <class Position>
WKVLAB_INLINE inline void step(Position& row, Index stride) {
  row += stride;
  asm("" : "+r"(row));
}

/// Calls body(0), ..., body(kCount - 1) with constants, so that arrays indexed by them can stay in
/// registers.
template <int kCount, class Body>
WKVLAB_INLINE inline void unroll(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) WKVLAB_INLINE {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

/// One vector at a time would wait for each result in turn. This many keep the processor busy.
inline constexpr int kGroup = 4;

template <class T, std::size_t kCount>
using Group = std::array<Batch<T>, kCount>;

/// Covers `size` elements with calls of body(first element, number of vectors as a constant).
template <class T, int kMost = kGroup, class Body>
WKVLAB_INLINE inline void in_groups(Index size, const Body& body) {
  Index at = 0;
  for (; at + kMost * kLanes<T> <= size; at += kMost * kLanes<T>) {
    body(at, std::integral_constant<int, kMost>{});
  }
  if constexpr (kMost > 1) {
    for (; at < size; at += kLanes<T>) body(at, std::integral_constant<int, 1>{});
  }
}

/// Lane i of the result is lane kSource[i] of x and y laid end to end.
template <int... kSource, class T>
WKVLAB_INLINE inline Batch<T> shuffle(Batch<T> x, Batch<T> y) {
  using Register = typename Batch<T>::register_type;
#if defined(__clang__)
  return Register(__builtin_shufflevector(Register(x), Register(y), kSource...));
#else
  using Lane = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
  typedef Lane Mask __attribute__((vector_size(sizeof(Register))));
  return Register(__builtin_shuffle(Register(x), Register(y), Mask{kSource...}));
#endif
}

/// Swaps the odd blocks of kBlock lanes in x with the even ones in y.
template <int kBlock, class T>
WKVLAB_INLINE inline void swap_blocks(Batch<T>& x, Batch<T>& y) {
  constexpr int kSize = kLanes<T>;
  [&]<int... kLane>(std::integer_sequence<int, kLane...>) WKVLAB_INLINE {
    const Batch<T> even =
        shuffle<((kLane & kBlock) != 0 ? kSize + kLane - kBlock : kLane)...>(x, y);
    y = shuffle<((kLane & kBlock) != 0 ? kSize + kLane : kLane + kBlock)...>(x, y);
    x = even;
  }(std::make_integer_sequence<int, kSize>{});
}

/// Transposes as many vectors as there are lanes.
template <class T, int kBlock = kLanes<T> / 2>
WKVLAB_INLINE inline void transpose_square(Batch<T>* rows) {
  unroll<kLanes<T>>([&](auto i) WKVLAB_INLINE {
    if constexpr ((i & kBlock) == 0) swap_blocks<kBlock>(rows[i], rows[i + kBlock]);
  });
  if constexpr (kBlock > 1) transpose_square<T, kBlock / 2>(rows);
}

/// Lane i of the result is the sum of the lanes of rows[i], for i < kCount. It overwrites `rows`.
template <int kCount, class T, int kBlock = kLanes<T> / 2>
WKVLAB_INLINE inline Batch<T> lane_sums(Batch<T>* rows) {
  constexpr int kLeft = kCount < kBlock ? kCount : kBlock;
  unroll<kLeft>([&](auto i) WKVLAB_INLINE {
    Batch<T> other = rows[i + kBlock < kCount ? i + kBlock : i];
    swap_blocks<kBlock>(rows[i], other);
    rows[i] += other;
  });
  if constexpr (kBlock > 1) return lane_sums<kLeft, T, kBlock / 2>(rows);
  return rows[0];
}

}  // namespace wkvlab::simd::WKVLAB_SIMD_SET
