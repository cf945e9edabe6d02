// The factored rung: delta_rule and gla in bfloat16, on the matrix cores.
//
// A number that belongs to a whole step commutes with every product. So β, the scale and the norms
// never touch q and k: they multiply the small results afterwards. So does a decay that is one
// number for each head (by_head/), and then q and k go to the matrix cores just as they lie in
// memory. A decay for each channel (by_channel/) has to be applied to the keys.
//
// A step has one writer, b = β k, which writes e. It has a reader q, and with the rank-one term a
// second one, a = −k, which reads what is added to v to make e. Without that term, e is v.
#pragma once

#include <string>

#include "optimized/matrix_state/chunked/memory/values.hpp"
#include "optimized/matrix_state/registers/wide.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

using chunked::Array;
using Chunk = chunked::Chunk<Bfloat16>;

/// A background copy takes a cycle for each row of banks that it touches, of this many bytes.
inline constexpr int kBankRow = 128;

/// A chunk's 16 steps of N channels, in shared memory.
template <int N>
struct alignas(kBankRow) Rows : SharedTiles<Bfloat16, N> {};

/// The gradients' kernel holds five arrays of a segment, and AMD has room for them up to this size.
#if defined(WKVLAB_NVIDIA)
inline constexpr int kLargestHead = 128;
#else
inline constexpr int kLargestHead = 64;
#endif

inline constexpr int kSegmentChunks = Segments::kCheckpointSteps / kTile;

enum Reader : std::uint8_t { kQ, kA };

template <class Algebra>
inline constexpr int kReaders = Algebra::kHasRankOne ? 2 : 1;

/// What both kernels read.
struct Keys {
  Heads heads;
  Array q, k;
  Array w_by_channel;
  Scalars<float> w_by_head, beta;
  bool normalize;
};

/// S or dS as it enters each segment: [slots][H][N / 16 of V][N / 16 of K] rounded tiles.
struct Checkpoints {
  std::byte* data = nullptr;

  template <int N>
  WKVLAB_DEVICE std::byte* of(const Heads& heads, Index slot, Index head) const {
    return data + (slot * heads.H + head) * N * N * sizeof(Bfloat16);
  }
};

/// 1 / ‖q‖ and 1 / ‖k‖ at a lane's own step.
using Norms = Pack<float, 2>;

/// What the reverse sweep leaves of them for the key gradients: [slots][H][64 steps].
struct KeptNorms {
  Norms* data = nullptr;

  WKVLAB_DEVICE Norms* of(const Heads& heads, Index slot, Index head, int chunk) const {
    return data + ((slot * heads.H + head) * kSegmentChunks + chunk) * kTile;
  }
};

struct Sweep {
  Keys keys;
  Array values, outputs;  ///< v and y, or dy and dv.
  Array errors;           ///< Where the forward pass keeps e, if it does.
  View start, finish;     ///< The initial and the final state, or their gradients in reverse.
  Checkpoints checkpoints;
  const int* order;  ///< In which to start the sequences, if not as they come.
  KeptNorms norms;
};

struct KeyGradients {
  Keys keys;
  Array written;     ///< e
  Array d_reads[2];  ///< The gradient of what each reader read: dy, and dv.
  Checkpoints states, state_gradients;
  Array dq, dk, dw, d_beta;
  float* group_sums;  ///< Where value heads share their keys: dq and dk so far, as the lanes hold
                      ///< them.
  KeptNorms norms;
};

std::string refusal(const Call& call);
bool suits(const Call& call);

WKVLAB_DEVICE Operand<Bfloat16> identity() {
  return ones_where([](int row, int column) { return row == column; });
}

/// An operand's numbers as sums. The matrix cores do this in fewer instructions than widening
/// would.
WKVLAB_DEVICE Tile as_sums(const Operand<Bfloat16>& x) {
  Tile sums{};
  multiply_add(sums, x, identity());
  return sums;
}

}  // namespace wkvlab::WKVLAB_TARGET::factored
