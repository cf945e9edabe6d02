// The product of two large matrices, sum[i][j] = Σₖ X[i][k] Y[j][k], in blocks that fit the caches.
// The caller supplies the operands a line at a time, so they need not exist as matrices. The result
// is the same to the bit for any number of threads.
#pragma once

#include <algorithm>
#include <functional>

#include "optimized/runtime/context.hpp"
#include "optimized/simd/blocks.hpp"
#include "optimized/simd/dispatch.hpp"

namespace wkvlab::simd {

/// An odd number of whole vectors, so that the rows of a block do not share their cache sets.
constexpr Index pitch_for(Index size) { return round_up(size, kMostLanes) | kMostLanes; }

/// The i-th of the ranges of this length that cover [0, size).
inline Columns nth_range(Index i, Index length, Index size) {
  return {i * length, std::clamp<Index>(size - i * length, 0, length)};
}

/// An array that starts on a cache line, which a workspace need not.
template <class T>
T* take_aligned(Arena& workspace, Index count) {
  constexpr Index kSize = sizeof(T);
  T* data = workspace.take<T>(count + kCacheLine / kSize);
  return data + -reinterpret_cast<std::uintptr_t>(data) % kCacheLine / kSize;
}

}  // namespace wkvlab::simd

namespace wkvlab::simd::gemm {

/// One call of the vector routine takes a band of X and a strip of Y, for this much of the depth.
inline constexpr Index kDepth = 256;
inline constexpr Index kBand = 96;

template <class T>
Index strip_for(const Routines<T>& vector) {
  return vector.lanes * (vector.lanes * sizeof(T) == 32 ? 2 : 4);
}

/// The decays of a band that is simply added to.
template <class T>
inline constexpr auto kOnes = [] {
  std::array<T, kBand> ones{};
  ones.fill(T(1));
  return ones;
}();

/// The axis along which an operand's lines run: [rows, depth] or [depth, rows].
enum class Along : bool { depth, rows };

template <class T>
struct Factor {
  Along along;
  /// Fills `to` with a range of one line. Several threads call it at once.
  std::function<void(Index line, Columns range, T* to)> load;
  Rows<const T> stored = {};  ///< The lines, if they lie in memory and so can be fetched early.
};

template <class T>
Factor<T> stored_factor(Along along, const T* data, Index stride) {
  return {along,
          [=](Index line, Columns range, T* to) {
            std::copy_n(data + line * stride + range.first, range.count, to);
          },
          {data, stride}};
}

/// It is fastest with X along the depth and Y along its rows; any other is transposed on the way.
template <class T>
struct Product {
  Index rows, columns, depth;
  Factor<T> x, y;
  /// Takes a range of one row of the sums. Each is given once.
  std::function<void(Index part, Index row, Columns range, T* sums)> store;
  Index parts = 1;  ///< The depth is cut into this many, each with a result of its own.
};

/// Into how many parts to cut the depth, where the result alone is too small to share out.
Index parts_for(Index rows, Index columns, Index depth);

/// T is float or double.
template <class T>
void multiply(const Product<T>& product);

}  // namespace wkvlab::simd::gemm
