// Products with the state: most of the arithmetic of wkv6 and wkv7, and moves of matrices.
#pragma once

#include "optimized/simd/vector/batch.hpp"

namespace wkvlab::simd::WKVLAB_SIMD_SET {

WKVLAB_INLINE inline void prefetch_row(Lookahead& lookahead) {
  if (lookahead.count == 0) return;
  Lookahead::Stream& stream = lookahead.streams[lookahead.count - 1];
  for (Index at = 0; at < stream.bytes; at += kCacheLine) __builtin_prefetch(stream.row + at, 0, 2);
  __builtin_prefetch(stream.row + stream.bytes - 1, 0, 2);
  if (--stream.rows == 0) {
    --lookahead.count;
  } else {
    stream.row += stream.stride;
  }
}

/// One tile of a product, with its sums in registers: kHeight rows of kWidth vectors.
template <class T, int kHeight, int kWidth>
WKVLAB_INLINE inline void multiply_tile(const Product<T>& p, Index row, Index column) {
  std::array<std::array<Batch<T>, kWidth>, kHeight> sums;
  const auto each_sum = [&](const auto& visit) WKVLAB_INLINE {
    unroll<kHeight>([&](auto i) WKVLAB_INLINE {
      unroll<kWidth>([&](auto j) WKVLAB_INLINE { visit(sums[i][j], i, j); });
    });
  };
  if (p.initial.data != nullptr) {
    const T* initial = p.initial.data + row * p.initial.stride + column;
    each_sum([&](Batch<T>& sum, int i, int j) WKVLAB_INLINE {
      sum = Batch<T>(p.decay[row + i]) * load(initial + j * kLanes<T>);
      if (j + 1 == kWidth) step(initial, p.initial.stride);
    });
  } else {
    each_sum([](Batch<T>& sum, int, int) WKVLAB_INLINE { sum = Batch<T>(T(0)); });
  }

  const T* a = p.a + row * p.a_row_stride;
  const T* b = p.b.data + column;
#pragma GCC unroll 2
  for (Index d = p.depth; d > 0; --d, a += p.a_depth_stride, b += p.b.stride) {
    each_sum([&](Batch<T>& sum, int i, int j) WKVLAB_INLINE {
      sum = multiply_add(Batch<T>(a[i * p.a_row_stride]), load(b + j * kLanes<T>), sum);
    });
  }

  T* out = p.out.data + row * p.out.stride + column;
  each_sum([&](Batch<T>& sum, int, int j) WKVLAB_INLINE {
    store(out + j * kLanes<T>, sum);
    if (j + 1 == kWidth) step(out, p.out.stride);
  });
}

/// The rows [begin, end) from `column` on, in tiles of this size and then in narrower ones.
template <class T, int kHeight, int kWidth>
void multiply_band(const Product<T>& product, Index begin, Index end, Index column,
                   Lookahead& lookahead) {
  constexpr Index kColumns = kWidth * kLanes<T>;
  const Product<T> p = product;  // a copy, which no store can change
  for (; column + kColumns <= p.columns; column += kColumns) {
    for (Index row = begin; row < end; row += kHeight) {
      for (Index done = 0; done < kColumns; done += kMostLanes) prefetch_row(lookahead);
      multiply_tile<T, kHeight, kWidth>(p, row, column);
    }
  }
  if constexpr (kWidth > 1) {
    if (column == p.columns) return;
    multiply_band<T, kHeight, (kWidth + 1) / 2>(product, begin, end, column, lookahead);
  }
}

template <class T>
void multiply(const Product<T>& p, Lookahead& lookahead) {
  // Sums fill three quarters of the registers, where there are rows enough.
  constexpr int kSums = kRegisters * 3 / 4;
  Index sixes = p.rows / 6 * 6;
  if (sixes > 0 && p.rows - sixes == 2) sixes -= 6;  // two fours beat a six and a two
  const Index fours = sixes + (p.rows - sixes) / 4 * 4;
  const Index twos = p.rows / 2 * 2;
  if (sixes > 0) multiply_band<T, 6, kSums / 6>(p, 0, sixes, 0, lookahead);
  if (fours > sixes) multiply_band<T, 4, kSums == 12 ? 3 : 4>(p, sixes, fours, 0, lookahead);
  if (twos > fours) multiply_band<T, 2, 4>(p, fours, twos, 0, lookahead);
  if (p.rows > twos) multiply_band<T, 1, 4>(p, twos, p.rows, 0, lookahead);
}

template <class T>
void gather(Extent extent, const T* from, Index stride, const Index* picked, T* to) {
  for (Index i = 0; i < extent.steps; ++i, to += extent.width) {
    const T* row = from + picked[i] * stride;
    in_groups<T>(extent.width, [&](Index j, auto count) WKVLAB_INLINE {
      unroll<count>([&](auto n) WKVLAB_INLINE {
        store(to + j + n * kLanes<T>, load(row + j + n * kLanes<T>));
      });
    });
  }
}

template <class T>
void transpose(const T* from, Index rows, Index columns, T* to) {
  for (Index row = 0; row < rows; row += kLanes<T>) {
    for (Index column = 0; column < columns; column += kLanes<T>) {
      std::array<Batch<T>, kLanes<T>> square;
      const T* source = from + row * columns + column;
      T* target = to + column * rows + row;
      unroll<kLanes<T>>([&](auto i) WKVLAB_INLINE { square[i] = load(source + i * columns); });
      transpose_square<T>(square.data());
      unroll<kLanes<T>>([&](auto i) WKVLAB_INLINE { store(target + i * rows, square[i]); });
    }
  }
}

template <class T>
void column_dots(Extent extent, const T* x, const T* y, T* out) {
  in_groups<T>(extent.width, [&](Index j, auto count) WKVLAB_INLINE {
    Group<T, count> sums;
    unroll<count>([&](auto n) WKVLAB_INLINE { sums[n] = Batch<T>(T(0)); });
    for (Index at = j; at < extent.steps * extent.width; at += extent.width) {
      unroll<count>([&](auto n) WKVLAB_INLINE {
        sums[n] = multiply_add(load(x + at + n * kLanes<T>), load(y + at + n * kLanes<T>), sums[n]);
      });
    }
    unroll<count>([&](auto n) WKVLAB_INLINE { store(out + j + n * kLanes<T>, sums[n]); });
  });
}

}  // namespace wkvlab::simd::WKVLAB_SIMD_SET
