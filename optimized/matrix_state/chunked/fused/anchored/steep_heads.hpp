// The anchored kernels need mild decays. The sigmoid form guarantees them, but RWKV-7's also reach
// us in the raw and log forms, which do not. For those, a scan of w marks each head of each
// sequence that has a steep step. The anchored kernels then take the others, and leave these to the
// kernels that take any decay.
#pragma once

#include "optimized/gpu/bounds.hpp"
#include "optimized/matrix_state/chunked/fused/table.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

struct SteepScan {
  static constexpr int kThreads = 256;
  static constexpr int kSteps = 256;  ///< For each block.

  Heads heads;
  Array w;
  int* is_steep;

  /// Whether 1/2 ≤ λ ≤ 1. RWKV-7's λ is above 0.545.
  WKVLAB_DEVICE bool is_mild(float x) const {
    return heads.decay == Decay::raw ? x <= -0.3665F : x >= -0.693F && x <= 0;
  }

  WKVLAB_DEVICE bool are_mild(const Words& words) const {
    bool all = true;
    if (w.dtype == DType::float32) {
      WKVLAB_UNROLL
      for (const std::uint32_t word : words.at) all &= is_mild(bits_as<float>(word));
    } else {
      const Tile x =
          w.dtype == DType::float16 ? widen_words<Float16>(words) : widen_words<Bfloat16>(words);
      WKVLAB_UNROLL
      for (const float number : x.at) all &= is_mild(number);
    }
    return all;
  }

  WKVLAB_DEVICE void run() const {
    constexpr int kInFlight = 4;
    const unsigned head = blockIdx.x % static_cast<unsigned>(heads.H);
    const Segment part =
        Segments{kSteps}.in_slot(heads.sequences, blockIdx.x / static_cast<unsigned>(heads.H));
    if (part.steps <= 0) return;
    int& mark = is_steep[part.sequence.index * heads.H + head];
    if (mark != 0) return;  // another block has found one, so this need not look
    const Chunk<Bfloat16> rows{.batch = static_cast<unsigned>(part.sequence.batch),
                               .step = part.sequence.begin + part.first,
                               .head = head};
    const int packs = w.channels / (w.dtype == DType::float32 ? 4 : 8);
    const int stride = kThreads / packs;
    const int i = thread_index() % packs;
    WKVLAB_NO_UNROLL
    for (int first = thread_index() / packs; first < part.steps; first += kInFlight * stride) {
      Words words[kInFlight];
      WKVLAB_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const int t = first + n * stride;
        words[n] = load_words_if(t < part.steps, rows.pack(w, t, i));
      }
      WKVLAB_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const int t = first + n * stride;
        if (t < part.steps && !are_mild(words[n]) &&
            heads.sequences.is_active(part.sequence, part.first + t))
          mark = 1;
      }
    }
  }
};

template <class Scan>
__global__ void clear_marks(int* is_steep, Index count) {
  const Index i = Index{blockIdx.x} * Scan::kThreads + thread_index();
  if (i < count) is_steep[i] = 0;
}

template <class Scan>
__global__ void __launch_bounds__(Scan::kThreads)
    mark_steep_heads(WKVLAB_BY_VALUE const Scan scan) {
  scan.run();
}

/// `is_steep` is [sequences,H].
template <class Scan = SteepScan>
void find_steep_heads(const Context& context, const Heads& heads, const Array& w, int* is_steep) {
  const Index count = heads.sequences.S * heads.H;
  launch(context, clear_marks<Scan>, ceil_div(count, Scan::kThreads), Scan::kThreads, is_steep,
         count);
  launch(context, mark_steep_heads<Scan>, Segments{Scan::kSteps}.slots(heads.sequences) * heads.H,
         Scan::kThreads, Scan{heads, w, is_steep});
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
