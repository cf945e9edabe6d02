// The passes of the factored rung, for an `Algebra` with these members:
//
//   forward(chunk, S, V, keep)   returns a chunk's Y and moves S to its end; hands E to `keep`
//   backward(chunk, dS, dY)      returns its dV and moves dS to its start
//   kHasRankOne                  whether there are a and β
#pragma once

#include <algorithm>

#include "optimized/gpu/longest_first.hpp"
#include "optimized/matrix_state/chunked/passes.hpp"
#include "optimized/matrix_state/factored/by_channel/chunk.hpp"
#include "optimized/matrix_state/factored/by_channel/gradients.hpp"
#include "optimized/matrix_state/factored/by_head/chunk.hpp"
#include "optimized/matrix_state/factored/by_head/gradients.hpp"
#include "optimized/matrix_state/factored/sweep.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// What K and V are both padded to.
inline Index padded_size(const Call& call) {
  return std::max(call.sizes.K, call.sizes.V) <= 64 ? 64 : 128;
}

inline Index checkpoint_bytes(const Call& call) {
  return call.sizes.G * padded_size(call) * padded_size(call) * Index{sizeof(Bfloat16)};
}

template <class Algebra, int N, class Prepared, class Gradients>
void run_kernels(const Call& call, Context& context) {
  constexpr bool kRankOne = Algebra::kHasRankOne;
  const Sizes& n = call.sizes;
  const Keys keys = {.heads = Heads::of(call),
                     .q = Array(call.input("q")),
                     .k = Array(call.in.k),
                     .w_by_channel = Array(call.in.w.rank == 4 ? call.in.w : View{}),
                     .w_by_head = Scalars<float>(call.in.w.rank == 3 ? call.in.w : View{}),
                     .beta = Scalars<float>(kRankOne ? call.input("beta") : View{}),
                     .normalize = kRankOne && delta_rule::normalizes(call)};
  const Index slots = Segments{}.slots(keys.heads.sequences);
  const int wave_size = card(call).wave_size;
  const int* order = longest_first(call, context);
  const auto launch_sweep = [&](auto kernel, const Sweep& sweep) {
    using Block = SweepBlock<Algebra, N, Prepared, Pass::forward>;
    launch<typename Block::Shared>(context, kernel, keys.heads.count(), Block::kWaves * wave_size,
                                   sweep);
  };

  Checkpoints states;
  View errors;
  if (call.saving) {
    chunked::keep_to_one_family(call, context);
    states.data = context.saved.take<std::byte>(slots * checkpoint_bytes(call));
    if (kRankOne)
      errors = context.saved.take(dense_view(nullptr, DType::bfloat16, {n.B, n.T, n.G, n.V}));
  }
  if (call.pass == Pass::forward) {
    return launch_sweep(factored_sweep<Algebra, N, Prepared, Pass::forward>,
                        {keys, Array(call.in.v), Array(call.out.y), Array(errors), call.in.state,
                         call.out.state, states, order});
  }

  const Checkpoints state_gradients = {
      context.workspace.take<std::byte>(slots * checkpoint_bytes(call))};
  const KeptNorms norms = {
      context.workspace.take<Norms>(keys.normalize ? slots * n.G * Segments::kCheckpointSteps : 0)};
  launch_sweep(factored_sweep<Algebra, N, Prepared, Pass::backward>, {keys,
                                                                      Array(call.d_out.y),
                                                                      Array(call.d_in.v),
                                                                      {},
                                                                      call.d_out.state,
                                                                      call.d_in.state,
                                                                      state_gradients,
                                                                      order,
                                                                      norms});
  const Index blocks = slots * n.H;
  const KeyGradients pass = {.keys = keys,
                             .written = Array(kRankOne ? errors : call.in.v),
                             .d_reads = {Array(call.d_out.y), Array(call.d_in.v)},
                             .states = states,
                             .state_gradients = state_gradients,
                             .dq = Array(call.gradient("q")),
                             .dk = Array(call.d_in.k),
                             .dw = Array(call.d_in.w),
                             .d_beta = Array(kRankOne ? call.gradient("beta") : View{}),
                             .group_sums = context.workspace.take<float>(
                                 n.G > n.H ? blocks * 2 * Segments::kCheckpointSteps * N : 0),
                             .norms = norms};
  launch<typename Gradients::Shared>(context, factored_key_gradients<Gradients, N>, blocks,
                                     kSegmentChunks * wave_size, pass);
}

template <class Algebra, int N>
void run_at_size(const Call& call, Context& context) {
  if (call.in.w.rank == 4) {
    run_kernels<Algebra, N, ChunkByChannel<Algebra, N>, GradientsByChannel<Algebra, N>>(call,
                                                                                        context);
  } else {
    run_kernels<Algebra, N, ChunkByHead<Algebra, N>, GradientsByHead<Algebra, N>>(call, context);
  }
}

template <class Algebra>
void run(const Call& call, Context& context) {
  if (padded_size(call) == 64) return run_at_size<Algebra, 64>(call, context);
  run_at_size<Algebra, kLargestHead>(call, context);
}

template <class Algebra>
Kept keeps(const Call& call) {
  Kept kept = Segments{}.kept(checkpoint_bytes(call));
  if (Algebra::kHasRankOne) kept.per_step += call.sizes.G * call.sizes.V * Index{sizeof(Bfloat16)};
  return kept;
}

}  // namespace wkvlab::WKVLAB_TARGET::factored
