// Tiles on NVIDIA's tensor cores. Lane 4g + q holds rows g and g + 8, and in each the columns 2q,
// 2q + 1, 2q + 8 and 2q + 9. Sums and operands share that layout.
#pragma once

#include "optimized/gpu/numbers.hpp"
#include "optimized/gpu/wave.hpp"

namespace wkvlab::WKVLAB_TARGET::arch {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
inline constexpr bool kHasMatrixCores = false;
#else
inline constexpr bool kHasMatrixCores = true;
#endif

inline constexpr int kElements = 8;
inline constexpr int kRun = 2;
inline constexpr int kOperandElements = 8;
inline constexpr int kOperandRun = 2;
using Words = Pack<std::uint32_t, kOperandElements / 2>;

WKVLAB_DEVICE int row(int e) { return lane_index() >> 2 | e / 2 % 2 * 8; }
WKVLAB_DEVICE int column(int e) { return (lane_index() & 3) << 1 | (e % 2 + e / 4 * 8); }
WKVLAB_DEVICE int operand_column(int e) { return column(e); }
WKVLAB_DEVICE Words to_operand(const Words& rounded) { return rounded; }

template <class Half>
WKVLAB_DEVICE void multiply_add(float (&sum)[kElements], const Words& x, const Words& y) {
  WKVLAB_UNROLL
  for (int half = 0; half < 2; ++half) {  // the instruction makes 8 columns
    float* c = half == 0 ? sum : sum + 4;
    const std::uint32_t b[2] = {y.at[half], y.at[half + 2]};
#if defined(WKVLAB_EMULATED)
    emulator::multiply_add(emulator::kMma, dtype_of<Half>, x.at, b, c);
#else
#define WKVLAB_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (std::is_same_v<Half, Bfloat16>) {
      WKVLAB_MMA("bf16");
    } else {
      WKVLAB_MMA("f16");
    }
#undef WKVLAB_MMA
#endif
  }
}

/// Loads an operand with one instruction. `address(row, column)` is where the stored tile has 8
/// consecutive columns. The two sides of a product want their words in different registers.
template <bool kTransposed, bool kRightSide, class Address>
WKVLAB_DEVICE Words load_operand(Address address) {
  const int quarter = lane_index() / 8;
  const bool rows_first = kTransposed == kRightSide;
  const int top = (rows_first ? quarter % 2 : quarter / 2) * 8;
  const int left = (rows_first ? quarter / 2 : quarter % 2) * 8;
  const void* mine = address(top + lane_index() % 8, left);
  std::uint32_t w[4];
#if defined(WKVLAB_EMULATED)
  emulator::load_matrices(mine, kTransposed, w);
#else
#define WKVLAB_LDMATRIX(option)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])                             \
               : "r"(static_cast<unsigned>(__cvta_generic_to_shared(mine)))                 \
               : "memory")
  if constexpr (kTransposed) {
    WKVLAB_LDMATRIX(".trans");
  } else {
    WKVLAB_LDMATRIX("");
  }
#undef WKVLAB_LDMATRIX
#endif
  return kRightSide ? Words{{w[0], w[2], w[1], w[3]}} : Words{{w[0], w[1], w[2], w[3]}};
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
/// Stores four 8×8 matrices, one for each word. `mine` is the address in shared memory of row
/// lane % 8 of matrix lane / 8.
template <bool kTransposed>
WKVLAB_DEVICE void store_matrices(unsigned mine, const Words& words) {
#define WKVLAB_STMATRIX(option)                                                       \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" option                                 \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(mine),                     \
               "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]) \
               : "memory")
  if constexpr (kTransposed) {
    WKVLAB_STMATRIX(".trans");
  } else {
    WKVLAB_STMATRIX("");
  }
#undef WKVLAB_STMATRIX
}
#endif

}  // namespace wkvlab::WKVLAB_TARGET::arch
