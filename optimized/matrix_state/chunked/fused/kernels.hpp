// Which calls the fused kernels take.
#pragma once

#include <algorithm>

#include "optimized/gpu/bounds.hpp"
#include "optimized/matrix_state/chunked/fused/anchored/backward.hpp"
#include "optimized/matrix_state/chunked/fused/anchored/forward.hpp"
#include "optimized/matrix_state/chunked/fused/anchored/steep_heads.hpp"
#include "optimized/matrix_state/chunked/fused/choice.hpp"
#include "optimized/matrix_state/chunked/fused/sweep.hpp"
#include "optimized/matrix_state/chunked/fused/tree/backward.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// For a backward pass, `sweep` is the reversed one, but with the forward pass's trail.
template <class Block>
__global__ void WKVLAB_LAUNCH_BOUNDS(Block::kThreads, Block::kResident)
    fused_kernel(WKVLAB_BY_VALUE const Sweep sweep, WKVLAB_BY_VALUE const typename Block::Op op) {
  if constexpr (arch::kHasMatrixCores)
    Block(sweep, op, block_shared<typename Block::Shared>()).run();
}

template <class Algebra, class T, int K, int kSlabs, int kSlots = kSegmentChunks>
using AnchoredSweep = SweepBlock<AnchoredChunks, Algebra, T, K, kSlabs, kSlots>;

inline bool are_packed(const std::array<Array, 4>& arrays) {
  return std::ranges::all_of(arrays, [](const Array& array) { return array.is_packed; });
}

/// A call's way to these kernels.
template <class Algebra>
class Launcher {
  using Op = PlainArrays<Algebra>;

 public:
  /// It takes its workspace here, since that may not depend on the arrays' layout.
  Launcher(const Problem& problem, Context& context, const Op& op, Sweep& sweep)
      : problem_(problem), context_(context), op_(op), sweep_(sweep) {
    if (needs_scan()) is_steep_ = context.workspace.take<int>(problem.sequences.S * problem.H);
  }

  bool takes_inputs() const {
    const int largest_head = (Algebra::kRankOne ? 128 : 64) - (problem_.is_precise() ? 64 : 0);
    const bool takes_form =
        Algebra::kRankOne ? problem_.decay == Decay::sigmoid || needs_scan() : is_raw_or_log();
    return takes_form && problem_.K <= largest_head && are_packed(op_.key) && op_.v.is_packed &&
           (op_.decay.is_packed_as(op_.v.dtype) || op_.decay.is_packed_as(DType::float32));
  }

  /// Some of these blocks need more shared memory than some cards have.
  template <class Block>
  bool try_launch(Index slices) const {
    using Shared = typename Block::Shared;
    if (Index{sizeof(Shared)} > card(problem_.call).shared_bytes) return false;
    if constexpr (Algebra::kRankOne) {
      if (needs_scan()) find_steep_heads(context_, problem_, op_.decay, is_steep_);
    }
    sweep_.heads.marks = is_steep_;
    launch<Shared, sizeof(Shared)>(context_, fused_kernel<Block>,
                                   sweep_.rows() * problem_.H * slices, Block::kThreads, sweep_,
                                   op_);
    sweep_.heads.selected = 1;
    return !needs_scan();
  }

 private:
  bool is_raw_or_log() const {
    return problem_.decay == Decay::raw || problem_.decay == Decay::log;
  }

  /// In a small call, or on short sequences, the scan's launches would cost more than they gain.
  bool needs_scan() const {
    const Index steps = problem_.sequences.B * problem_.sequences.T * problem_.H;
    return Algebra::kRankOne && is_raw_or_log() && !op_.w_offset &&
           problem_.averages_at_least(256) &&
           steps >= Index{1024} * card(problem_.call).multiprocessors;
  }

  const Problem& problem_;
  const Context& context_;
  const Op& op_;
  Sweep& sweep_;
  int* is_steep_ = nullptr;
};

/// A block's first round only fetches, so on short sequences the staged sweep is the faster.
/// Without the rank-one term it is also the faster on spans, and until bytes bound the call, as
/// they do on an H100 from 3.5 full heads for each multiprocessor.
template <class Algebra>
bool sweep_is_faster(const Problem& problem, const Sweep& sweep, Index blocks) {
  if (Algebra::kRankOne) return problem.is_precise() || problem.averages_at_least(32);
  return sweep.spans.length == 0 && problem.averages_at_least(256) && problem.K > 48 &&
         2 * blocks > Index{7} * card(problem.call).multiprocessors;
}

template <class Algebra>
bool try_sweep(const Problem& problem, Context& context, const PlainArrays<Algebra>& op,
               Sweep& sweep) {
  if (sweep.reversed) return false;
  const Launcher<Algebra> launcher(problem, context, op, sweep);
  const Index slices = ceil_div(sweep.columns, problem.K > 64 ? 128 : 64);
  const Index blocks = sweep.rows() * problem.H * slices;
  if (!launcher.takes_inputs() || sweep.span_decays != nullptr ||
      !(op.y.is_packed_as(op.v.dtype) || op.y.is_packed_as(DType::float32)) ||
      !sweep_is_faster<Algebra>(problem, sweep, blocks))
    return false;
  if constexpr (Algebra::kRankOne) {
    // With more blocks to a multiprocessor they are made smaller, so that more are resident.
    const Index each = ceil_div(blocks, card(problem.call).multiprocessors);
    if (problem.is_precise() && each > 2)
      return launcher.template try_launch<AnchoredSweep<Algebra, float, 64, 1, 2>>(slices);
    if (problem.is_precise())
      return launcher.template try_launch<AnchoredSweep<Algebra, float, 64, 1>>(slices);
    if (problem.K > 64 && each > 1)
      return launcher.template try_launch<AnchoredSweep<Algebra, Bfloat16, 128, 2>>(slices);
    if (problem.K > 64)
      return launcher.template try_launch<AnchoredSweep<Algebra, Bfloat16, 128, 1>>(slices);
    return launcher.template try_launch<AnchoredSweep<Algebra, Bfloat16, 64, 1>>(slices);
  } else {
    return launcher.template try_launch<SweepBlock<TreeChunks, Algebra, Bfloat16, 64, 1>>(slices);
  }
}

/// Whether TreeBackward beats a staged sweep and its key gradients. Its blocks go two at a time and
/// each walks a whole head, whereas the key gradients fill the card with any number of heads. The
/// times are an H200's, in ms for 4096 steps, with decays steep enough for the tree.
inline bool tree_is_faster(const Problem& problem, const Sweep& sweep) {
  const Index multiprocessors = card(problem.call).multiprocessors;
  const Index blocks = sweep.rows() * problem.H;
  const Index each = ceil_div(blocks, multiprocessors);
  const Index pairs = each / 2;
  const double fused = 0.8 * static_cast<double>(pairs) + (each % 2 == 1 ? 0.6 : 0);
  const double load = static_cast<double>(blocks) / static_cast<double>(multiprocessors);
  return problem.sequences.T > 0 && fused < 0.22 + (problem.K > kBand ? 0.41 : 0.25) * load;
}

template <class Algebra>
bool try_backward(const Problem& problem, Context& context, const PlainArrays<Algebra>& op,
                  Sweep& sweep) {
  const Launcher<Algebra> launcher(problem, context, op, sweep);
  if (!launcher.takes_inputs() || ceil_div(problem.V, 64) != ceil_div(problem.K, 64) ||
      !are_packed(op.gradient) || !op.dv.is_packed || !op.dw.is_packed_as(op.decay.dtype))
    return false;
  if constexpr (Algebra::kRankOne) {
    if (problem.is_precise())
      return launcher.template try_launch<AnchoredBackward<Algebra, float, 64, 2>>(1);
    if (problem.K > 64)
      return launcher.template try_launch<AnchoredBackward<Algebra, Bfloat16, 128, 1>>(1);
    return launcher.template try_launch<AnchoredBackward<Algebra, Bfloat16, 64, 1>>(1);
  } else {
    if (!tree_is_faster(problem, sweep) ||
        !launcher.template try_launch<TreeBackward<Algebra, 64>>(1))
      return false;
    op.du.add_up(context, problem.call.d_in.u, sweep.rows());
    return true;
  }
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
