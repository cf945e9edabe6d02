// The tables in which the fused kernels hold a chunk in shared memory.
#pragma once

#include "optimized/matrix_state/chunked/memory/values.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// The reverse of arch::load_operand: stores a tile of 16-bit numbers, or its transpose.
template <bool kTransposed, class Address>
WKVLAB_DEVICE void store_tile(const Words& words, Address address) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  const int quarter = lane_index() / 8;
  const int top = (kTransposed ? quarter / 2 : quarter % 2) * 8;
  const int left = (kTransposed ? quarter % 2 : quarter / 2) * 8;
  const auto mine =
      static_cast<unsigned>(__cvta_generic_to_shared(address(top + lane_index() % 8, left)));
  arch::store_matrices<kTransposed>(mine, words);
#else
  WKVLAB_UNROLL
  for (int e = 0; e < arch::kElements; e += kTransposed ? 1 : 2) {
    if constexpr (kTransposed) {
      *address(arch::column(e), arch::row(e)) =
          static_cast<std::uint16_t>(words.at[e / 2] >> e % 2 * 16);
    } else {
      *reinterpret_cast<std::uint32_t*>(address(arch::row(e), arch::column(e))) = words.at[e / 2];
    }
  }
#endif
}

/// K / 16 tiles side by side, in rows that suit background copies. An array arrives with a row for
/// each step. A decayed key then takes its place tile by tile, with a row for each channel.
template <class T, int K>
class Table {
 public:
  /// The i-th 8 columns of a row.
  WKVLAB_DEVICE Words& pack(int piece, unsigned row, unsigned i) {
    return reinterpret_cast<Words&>(elements_[piece][offset(row, 8 * i)]);
  }

  /// Tile j, or its transpose. A U of one piece leaves any second piece alone.
  template <Side kSide, bool kTransposed = false, class U = T>
  WKVLAB_DEVICE Operand<U> load(unsigned j) {
    return load_from<U, kSide, kTransposed>(
        [&](int row, int column) { return in_tile(j, row, column); });
  }

  template <bool kTransposed = false, class U = T>
  WKVLAB_DEVICE void store(unsigned j, const RoundedTile<U>& x) {
    store_to<U, kTransposed>(x, [&](int row, int column) { return in_tile(j, row, column); });
  }

  // A decayed key as WaveState wants it, with its channels in a band's order. `tile` has a column
  // for each of them, and so has what `put` takes.

  template <Side kSide>
  WKVLAB_DEVICE Operand<T> tile(int c) {
    return load_from<T, kSide, true>([&](int row, int column) { return in_band(c, row, column); });
  }

  template <Side kSide>
  WKVLAB_DEVICE Operand<T> transposed_tile(int c) {
    return load_from<T, kSide, false>([&](int row, int column) { return in_band(c, row, column); });
  }

  WKVLAB_DEVICE void put(int c, const RoundedTile<T>& x) {
    store_to<T, true>(x, [&](int row, int column) { return in_band(c, row, column); });
  }

 private:
  /// A row's packs are shuffled by its number. That keeps both 8 rows in order and the rows of a
  /// band's order free of bank conflicts.
  static WKVLAB_DEVICE unsigned offset(unsigned row, unsigned column) {
    return row * K + (column ^ (row % 8 ^ row / 8 * 4) * 8);
  }

  // These two are spelled so that few registers, and constants, serve for all tiles.

  static WKVLAB_DEVICE unsigned in_tile(unsigned j, unsigned row, unsigned column) {
    return (offset(row, column) ^ j % 4 * kTile) + j / 4 * 4 * kTile;
  }

  static WKVLAB_DEVICE unsigned in_band(unsigned c, int row, unsigned column) {
    const unsigned channel = band::channel(0, row);
    const unsigned first = offset(channel % kTile, channel / kTile * kTile + column);
    return (first ^ (c + c / 2) % 2 * kBand) + c % 2 * 4 * K + c / 4 * 4 * kTile;
  }

  template <class U, Side kSide, bool kTransposed, class Place>
  WKVLAB_DEVICE Operand<U> load_from(Place place) {
    Operand<U> x;
    WKVLAB_UNROLL
    for (int p = 0; p < kPieces<U>; ++p) {
      x.piece[p] = arch::load_operand < kTransposed,
      kSide ==
          Side::right > ([&](int row, int column) { return &elements_[p][place(row, column)]; });
    }
    return x;
  }

  template <class U, bool kTransposed, class Place>
  WKVLAB_DEVICE void store_to(const RoundedTile<U>& x, Place place) {
    WKVLAB_UNROLL
    for (int p = 0; p < kPieces<U>; ++p) {
      store_tile<kTransposed>(
          x.piece[p], [&](int row, int column) { return &elements_[p][place(row, column)]; });
    }
  }

  alignas(128) std::uint16_t elements_[kPieces<T>][kTile * K];
};

/// A chunk's w or dw, with a row for each step.
template <int K>
union DecayTable {
  Table<Bfloat16, K> narrow;
  float wide[kTile * K];

  WKVLAB_DEVICE float& wide_at(unsigned t, unsigned channel) {
    return wide[t * K + (channel ^ t / 2 % 4 * 8)];
  }

  /// The same for element e of tile j, whose rows are channels, in fewer instructions.
  WKVLAB_DEVICE float& wide_element(unsigned j, int e) {
    const unsigned t = arch::column(0);
    const unsigned first = t * K + ((j * kTile + arch::row(0)) ^ t * 4);
    return wide[(first ^ e / 2 % 2 * 8) + (e % 2 + e / 4 * 8) * K];
  }
};

/// The activations' dtype. Only kernels of two pieces are given float16.
template <class T>
struct Format {
  DType dtype;

  WKVLAB_DEVICE bool is_float16() const { return kPieces<T> == 2 && dtype == DType::float16; }

  /// Calls visit(a number of that dtype).
  template <class Visit>
  WKVLAB_DEVICE void visit(Visit visit) const {
    if (is_float16()) {
      if constexpr (kPieces<T> == 2) visit(Float16{});
    } else {
      visit(Bfloat16{});
    }
  }
};

template <class Element>
WKVLAB_DEVICE Tile widen_words(const Words& words) {
  if constexpr (std::is_same_v<Element, Bfloat16>) {
    return to_tile<Bfloat16>({{words}});
  } else {
    Tile x;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e)
      x.at[e] = widen(Element{static_cast<std::uint16_t>(words.at[e / 2] >> e % 2 * 16)});
    return x;
  }
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
