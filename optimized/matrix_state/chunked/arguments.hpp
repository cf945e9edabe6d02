// What the chunked engine's kernels take, besides the op's own arrays.
#pragma once

#include "optimized/gpu/backend.hpp"
#include "optimized/gpu/segments.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

inline constexpr int kLargestHead = 256;
inline constexpr int kChunkSteps = 16;
inline constexpr int kSegmentChunks = Segments::kCheckpointSteps / kChunkSteps;
inline constexpr int kWaves = 4;  ///< In each block.

/// The states that a call carries.
struct Heads {
  Sequences sequences;
  Index H, K, V;
  Decay decay;
  float scale;  ///< Of r.

  /// Where two kernels share a call, as some do on NVIDIA, each takes the heads whose mark is
  /// `selected`.
  int selected = 0;
  const int* marks = nullptr;  ///< [sequences,H]

  WKVLAB_DEVICE bool leaves_out([[maybe_unused]] const Sequence& sequence,
                                [[maybe_unused]] Index head) const {
#if defined(WKVLAB_NVIDIA)
    if (marks != nullptr) return marks[sequence.index * H + head] != selected;
#endif
    return false;
  }

  /// Of 32 channels.
  WKVLAB_HOST_DEVICE int key_bands() const { return static_cast<int>(K + 31) / 32; }
  WKVLAB_HOST_DEVICE int value_bands() const { return static_cast<int>(V + 31) / 32; }
};

/// What a sweep leaves for the key gradients, rounded as its operands are. See memory/trail.hpp.
struct Trail {
  std::byte* states = nullptr;    ///< S or dS, as it enters each segment.
  std::byte* feedback = nullptr;  ///< z or dz, for an op with the rank-one term.
};

struct Sweep {
  Heads heads;
  bool reversed = false;  ///< It carries dS back through time, rather than S forward.
  bool has_outputs = true;
  Trail trail;

  /// A block walks a whole sequence, or one span of it if spans have a length.
  Segments spans{.length = 0};
  const int* order = nullptr;  ///< In which to start whole sequences, if not as they come.

  /// [rows,H,K,columns], with a row for each span or sequence. An absent initial state is zero.
  View initial, final;

  /// To learn how a span maps the state. With the rank-one term, the columns from `identity_column`
  /// on start as the identity. Without, `span_decays` [spans,H,K] gets the product of its decays.
  Index columns = 0;
  Index identity_column = -1;
  float* span_decays = nullptr;

  Index rows() const { return spans.length > 0 ? spans.slots(heads.sequences) : heads.sequences.S; }
};

struct KeyGradients {
  Heads heads;
  Trail forward, backward;
};

/// A call, as the host sees it. An op whose sizes or options go by other names overwrites them.
struct Problem : Heads {
  explicit Problem(const Call& call);

  /// Whether operands are held in two bfloat16 pieces, rather than one.
  bool is_precise() const;
  /// Whether the sequences have this many steps, on average.
  bool averages_at_least(Index steps) const {
    return sequences.B * sequences.T >= steps * sequences.S;
  }
  int block_threads() const { return kWaves * card(call).wave_size; }

  const Call& call;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked
