// More that can be done with a tile once it is rounded: transposing it, and storing it.
#pragma once

#include "optimized/gpu/shared_matrix.hpp"

namespace wkvlab::WKVLAB_TARGET {

/// `store_if` for a bfloat16.
WKVLAB_DEVICE void store_if(bool wanted, Bfloat16* shared, Bfloat16 value) {
#if defined(__CUDA_ARCH__)
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0; @wanted st.shared.b16 [%1], %2; }" ::"r"(
          static_cast<int>(wanted)),
      "r"(static_cast<unsigned>(__cvta_generic_to_shared(shared))), "h"(value.bits)
      : "memory");
#else
  if (wanted) *shared = value;
#endif
}

/// The matrix of ones where holds(row, column), and zeros elsewhere.
template <class Piece = Bfloat16, class Holds>
WKVLAB_DEVICE Operand<Piece> ones_where(Holds holds) {
  constexpr std::uint32_t kOne = std::is_same_v<Piece, Bfloat16> ? 0x3f80 : 0x3c00;
  Operand<Piece> ones;
  WKVLAB_UNROLL
  for (int e = 0; e < arch::kOperandElements; e += 2) {
    std::uint32_t& word = ones.piece[0].at[e / 2];
    word = (holds(arch::row(e), arch::operand_column(e)) ? kOne : 0) |
           (holds(arch::row(e), arch::operand_column(e + 1)) ? kOne << 16 : 0);
#if defined(__CUDA_ARCH__)
    // Blocks are flat, so this is zero. If nvcc knew a word to be a constant, or equal to another,
    // it would put the operand together anew for each instruction.
    word += threadIdx.z * (e + 1 + 8 * holds(0, 0) + 16 * holds(1, 0) + 32 * holds(0, 1));
#endif
  }
  return ones;
}

/// sum += X·Yᵀ, where X is exact in one piece.
template <class T>
WKVLAB_DEVICE void exact_multiply_add(Tile& sum, const Operand<PieceOf<T>>& x,
                                      const Operand<T>& y) {
  WKVLAB_UNROLL
  for (int p = kPieces<T> - 1; p >= 0; --p)
    arch::multiply_add<PieceOf<T>>(sum.at, x.piece[0], y.piece[p]);
}

/// The elements of x where `ones` has a one, and zeros.
template <class T>
WKVLAB_DEVICE Operand<T> only_where(Operand<T> x, const Operand<Bfloat16>& ones) {
  WKVLAB_UNROLL
  for (int i = 0; i < arch::kOperandElements / 2; ++i) {
    const std::uint32_t mask = (ones.piece[0].at[i] >> 7 & 0x10001U) * 0xffffU;
    WKVLAB_UNROLL
    for (auto& piece : x.piece) piece.at[i] &= mask;
  }
  return x;
}

/// Puts a lane's words in the order in which the right side of a product wants them in registers,
/// or back again. What is stored so can be loaded straight into place.
template <class T>
WKVLAB_DEVICE RoundedTile<T> for_right_side(RoundedTile<T> x) {
#if defined(WKVLAB_NVIDIA)
  WKVLAB_UNROLL
  for (auto& words : x.piece) words = {{words.at[0], words.at[2], words.at[1], words.at[3]}};
#endif
  return x;
}

/// On RDNA3 an operand takes twice the registers of a rounded tile. These have it made at each use,
/// rather than kept.
template <class T>
WKVLAB_DEVICE RoundedTile<T> anew(RoundedTile<T> x) {
#if defined(WKVLAB_RDNA3)
  WKVLAB_UNROLL
  for (auto& words : x.piece) pin(words.at);
#endif
  return x;
}

template <class T>
WKVLAB_DEVICE Operand<T> to_operand_anew(const RoundedTile<T>& x) {
  return to_operand<T>(anew<T>(x));
}

/// A function that gives piece p of x, as an operand.
template <class T>
WKVLAB_DEVICE auto pieces_of(const RoundedTile<T>& x) {
  return [&x](int p) { return to_operand_anew<Bfloat16>({{x.piece[p]}}); };
}

/// sum += X·Yᵀ, with each piece of X and Y made only when it is needed.
template <class T>
WKVLAB_DEVICE void multiply_add_pieces(Tile& sum, auto x, auto y) {
  const Operand<Bfloat16> y_high = y(0);
  if constexpr (kPieces<T> == 2) multiply_add(sum, x(1), y_high);
  const Operand<Bfloat16> x_high = x(0);
  multiply_add(sum, x_high, y_high);
  if constexpr (kPieces<T> == 2) multiply_add(sum, x_high, y(1));
}

/// Element i of N that were rounded to bfloat16 pieces.
template <class T, int N>
WKVLAB_DEVICE float widen(const Pieces<T, N>& x, int i) {
  const auto piece = [&](int p) {
    const std::uint32_t pair = x.piece[p].at[i / 2];
    return bits_as<float>(i % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
  };
  return kPieces<T> == 1 ? piece(0) : piece(0) + piece(kPieces<T> - 1);
}

template <class T>
WKVLAB_DEVICE Tile to_tile(const RoundedTile<T>& x) {
  Tile tile;
  WKVLAB_UNROLL
  for (int e = 0; e < arch::kElements; ++e) tile.at[e] = widen(x, e);
  return tile;
}

/// Where there is no instruction for this, it is a product with the identity, so a NaN may spread.
template <class T>
WKVLAB_DEVICE RoundedTile<T> transposed_tile(const RoundedTile<T>& x) {
  RoundedTile<T> result;
  WKVLAB_UNROLL
  for (int p = 0; p < kPieces<T>; ++p) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    WKVLAB_UNROLL
    for (int i = 0; i < 4; ++i) {  // four blocks of 8 × 8, of which two trade places
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(result.piece[p].at[i / 2 + i % 2 * 2])
                   : "r"(x.piece[p].at[i]));
    }
#else
    Tile sum{};
    const auto identity = ones_where<PieceOf<T>>([](int row, int column) { return row == column; });
    arch::multiply_add<PieceOf<T>>(sum.at, identity.piece[0], arch::to_operand(x.piece[p]));
    Pack<std::uint32_t, arch::kElements / 2> words;
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; e += 2) {
      const auto exact = [&](int i) { return bits_as<std::uint32_t>(sum.at[i]); };
      words.at[e / 2] = std::is_same_v<T, Float16> ? narrow_pair<Float16>(sum.at[e], sum.at[e + 1])
                                                   : upper_halves(exact(e), exact(e + 1));
    }
    result.piece[p] = words;
#endif
  }
  return result;
}

template <class T>
WKVLAB_DEVICE Operand<T> transposed(const RoundedTile<T>& x) {
  return to_operand<T>(transposed_tile<T>(x));
}

/// 16 rows of rounded numbers in shared memory, as tiles side by side. On NVIDIA they lie in rows
/// of 32 columns, which suits background copies. Elsewhere, and with kInStrips, each tile is two
/// strips of 8 columns, so that each of its elements is at a constant distance from the lane's
/// first.
template <class T, int kColumns, bool kInStrips = false>
class SharedTiles {
 public:
  /// Of the first piece.
  WKVLAB_DEVICE Bfloat16& operator()(int row, unsigned column) {
    return *at(0, column / kTile, row, column % kTile);
  }

  /// 8 columns of a row from a multiple of 8 on, of one piece.
  WKVLAB_DEVICE Pack<std::uint32_t, 4>& group(int piece, int row, unsigned column) {
    return *reinterpret_cast<Pack<std::uint32_t, 4>*>(
        at(piece, column / kTile, row, column % kTile));
  }

  template <Side kSide, bool kTransposed = false>
  WKVLAB_DEVICE Operand<T> tile(int j) {
    Operand<T> x;
    WKVLAB_UNROLL
    for (int p = 0; p < kPieces<T>; ++p) x.piece[p] = piece<kSide, kTransposed>(j, p).piece[0];
    return x;
  }

  template <Side kSide, bool kTransposed = false>
  WKVLAB_DEVICE Operand<Bfloat16> piece(int j, int p) {
    return load_tile<Bfloat16, Bfloat16, kTransposed, kSide>(
        [&](int row, int column) { return at(p, j, row, column); });
  }

  template <Side kSide>
  WKVLAB_DEVICE Operand<T> transposed_tile(int j) {
    return tile<kSide, true>(j);
  }

  /// Stores x, or its transpose, as tile j.
  template <bool kTransposed = false>
  WKVLAB_DEVICE void put(int j, const RoundedTile<T>& x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    const int block = lane_index() / 8;
    const int top = (kTransposed ? block / 2 : block % 2) * 8;
    const int left = (kTransposed ? block % 2 : block / 2) * 8;
    WKVLAB_UNROLL
    for (int p = 0; p < kPieces<T>; ++p) {
      const auto mine =
          static_cast<unsigned>(__cvta_generic_to_shared(at(p, j, top + lane_index() % 8, left)));
      arch::store_matrices<kTransposed>(mine, x.piece[p]);
    }
#else
    put_by_lanes<kTransposed>(j, x);
#endif
  }

  /// `put`, in a way that also serves for an image of these tiles in device memory.
  template <bool kTransposed = false>
  WKVLAB_DEVICE void put_by_lanes(int j, const RoundedTile<T>& x) {
    constexpr int kRun = kTransposed ? 1 : arch::kRun;
    WKVLAB_UNROLL
    for (int p = 0; p < kPieces<T>; ++p) {
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; e += kRun) {
        Bfloat16* to = kTransposed ? at(p, j, arch::column(e), arch::row(e))
                                   : at(p, j, arch::row(e), arch::column(e));
        if constexpr (kRun == 1) {
          to->bits = static_cast<std::uint16_t>(x.piece[p].at[e / 2] >> e % 2 * 16);
        } else {
          Pack<std::uint32_t, kRun / 2> run;
          WKVLAB_UNROLL
          for (int i = 0; i < kRun / 2; ++i) run.at[i] = x.piece[p].at[e / 2 + i];
          store_pack(reinterpret_cast<std::uint32_t*>(to), run);
        }
      }
    }
  }

 private:
  WKVLAB_DEVICE Bfloat16* at(int piece, unsigned j, unsigned row, unsigned column) {
#if defined(WKVLAB_NVIDIA)
    if constexpr (!kInStrips && kColumns % (2 * kTile) == 0) {
      // A row's groups of 8 are shuffled by its number, which keeps tiles free of bank conflicts.
      const unsigned offset = ((row * 2 * kTile + column) ^ row / 2 % 4 * 8) ^ j % 2 * kTile;
      return elements_ + (j / 2 * kPieces<T> + piece) * 2 * kArea + offset;
    }
#endif
    return elements_ + (j * kPieces<T> + piece) * kArea +
           (column / 8 * (kTile * 8) + row * 8 + column % 8);
  }

  static constexpr int kArea = kTile * kTile;
  alignas(16) Bfloat16 elements_[kColumns * kTile * kPieces<T>];
};

}  // namespace wkvlab::WKVLAB_TARGET
