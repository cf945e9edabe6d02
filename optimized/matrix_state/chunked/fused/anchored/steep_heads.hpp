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
  static constexpr int kSteps = 512;  ///< For each block.
  static constexpr int kGlance = 16;  ///< The steps at which a first look is taken.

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

  /// Whether this wave finds a steep step, as one of the `threads` that share a part of a head.
  WKVLAB_DEVICE bool finds_in(const Segment& part, unsigned head, int thread, int threads) const {
    constexpr int kInFlight = 4;
    const Chunk<Bfloat16> rows{.batch = static_cast<unsigned>(part.sequence.batch),
                               .step = part.sequence.begin + part.first,
                               .head = head};
    const int packs = w.channels / (w.dtype == DType::float32 ? 4 : 8);
    const int stride = threads / packs;
    bool found = false;
    WKVLAB_NO_UNROLL
    for (int first = thread / packs; first < part.steps && !found; first += kInFlight * stride) {
      Words words[kInFlight];
      WKVLAB_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const int t = first + n * stride;
        words[n] = load_words_if(t < part.steps, rows.pack(w, t, thread % packs));
      }
      WKVLAB_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const int t = first + n * stride;
        found = found || (t < part.steps && !are_mild(words[n]) &&
                          heads.sequences.is_active(part.sequence, part.first + t));
      }
    }
    return in_any_lane(found);
  }
};

/// A wave for each head of each sequence gives it its first mark. Most steep heads show at once,
/// and so are not scanned.
template <class Scan>
__global__ void __launch_bounds__(Scan::kThreads) glance_at_heads(WKVLAB_BY_VALUE const Scan scan) {
  const Heads& heads = scan.heads;
  const unsigned i = blockIdx.x * (Scan::kThreads / kWaveSize) + wave_index();
  if (i >= heads.sequences.S * heads.H) return;
  const auto H = static_cast<unsigned>(heads.H);
  const Sequence sequence = heads.sequences.at(i / H);
  const Segment start{sequence, 0, std::min(sequence.length, Index{Scan::kGlance})};
  const bool found = scan.finds_in(start, i % H, lane_index(), kWaveSize);
  if (lane_index() == 0) scan.is_steep[i] = found ? 1 : 0;
}

template <class Scan>
__global__ void __launch_bounds__(Scan::kThreads)
    mark_steep_heads(WKVLAB_BY_VALUE const Scan scan) {
  const Heads& heads = scan.heads;
  const auto H = static_cast<unsigned>(heads.H);
  const unsigned head = blockIdx.x % H;
  const Segment part = Segments{Scan::kSteps}.in_slot(heads.sequences, blockIdx.x / H);
  if (part.steps <= 0) return;
  // Neighbouring marks share a cache line, where stores queue up. So each wave looks again first.
  volatile int& mark = scan.is_steep[part.sequence.index * heads.H + head];
  if (in_any_lane(mark != 0)) return;
  if (scan.finds_in(part, head, thread_index(), Scan::kThreads) && lane_index() == 0 && mark == 0)
    mark = 1;
}

/// `is_steep` is [sequences,H].
template <class Scan = SteepScan>
void find_steep_heads(const Context& context, const Heads& heads, const Array& w, int* is_steep) {
  const Scan scan{heads, w, is_steep};
  launch(context, glance_at_heads<Scan>,
         ceil_div(heads.sequences.S * heads.H, Scan::kThreads / kWaveSize), Scan::kThreads, scan);
  launch(context, mark_steep_heads<Scan>, Segments{Scan::kSteps}.slots(heads.sequences) * heads.H,
         Scan::kThreads, scan);
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
