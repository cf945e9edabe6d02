// The split rung: when there are too few heads to fill the GPU, cut time as well.
//
// A span of steps acts on the state as an affine map, S ↦ M S + E. So:
//
//   1. Sweep all spans side by side, from a zero state to find E, and from the identity to find M.
//      Without the rank-one term, M is diagonal: the product of the span's decays.
//   2. Compose the maps in order, which gives the state at the start of each span.
//   3. Sweep all spans side by side again, from those states.
//
// In reversed time the map is Mᵀ with another E, so the backward pass keeps M.

#include <algorithm>
#include <cmath>

#include "optimized/matrix_state/split/compose.hpp"
#include "optimized/matrix_state/split/split.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {
namespace {

/// How many heads the GPU sweeps at once.
Index capacity(const Problem& problem) {
  const bool is_medium = problem.K > 64 && problem.K <= 128;
  const Index slices = std::max<Index>(1, ceil_div(problem.V, is_medium ? 128 : 64));
  const Index blocks = problem.is_precise() || problem.K > 128 ? 2 : is_medium ? 1 : 4;
  return blocks * card(problem.call).multiprocessors / slices;
}

/// As many spans for each head as fill the GPU.
Index most_spans(const Problem& problem) {
  return std::max<Index>(2,
                         capacity(problem) / std::max<Index>(1, problem.sequences.B * problem.H));
}

/// That many, unless composing them, one after another, would take over.
Segments choose_spans(const Problem& problem) {
  const Index T = problem.sequences.T;
  const auto shortest = static_cast<Index>(std::sqrt(4.0 * static_cast<double>(T))) + 1;
  const Index length = std::max(ceil_div(T, most_spans(problem)), shortest);
  constexpr Index kUnit = Segments::kCheckpointSteps;
  return {.length = ceil_div(length, kUnit) * kUnit};
}

}  // namespace

void plan_spans(const Problem& problem, Context& context, const Kernels& kernels, Sweep& sweep) {
  cut_into(choose_spans(problem), problem, context, kernels, sweep);
}

void cut_into(Segments spans, const Problem& problem, Context& context, const Kernels& kernels,
              Sweep& sweep) {
  const Heads& n = problem;
  const bool is_diagonal = !kernels.has_rank_one_term();
  const bool reversed = sweep.reversed;
  Composition job{.heads = n,
                  .spans = spans,
                  .reversed = reversed,
                  .is_diagonal = is_diagonal,
                  .initial = sweep.initial,
                  .final = sweep.final};
  const auto take = [&](Arena& arena, Index columns) {
    return arena.take(
        dense_view(nullptr, DType::float32, {job.spans.slots(n.sequences), n.H, n.K, columns}));
  };

  // With the rank-one term, one forward sweep finds [E | M], as a state with K more columns.
  Arena& lasting = problem.call.saving ? context.saved : context.workspace;
  const View maps = take(lasting, is_diagonal ? 1 : n.V + n.K);
  const bool finds_both = !is_diagonal && !reversed;
  job.E = finds_both ? maps : take(context.workspace, n.V);
  job.M = maps;
  if (!is_diagonal && maps.data != nullptr) job.M.data = maps.as<float>() + n.V;
  job.starts = take(context.workspace, n.V);

  kernels.sweep(context, {.heads = n,
                          .reversed = reversed,
                          .has_outputs = false,
                          .spans = job.spans,
                          .final = job.E,
                          .columns = job.E.shape[3],
                          .identity_column = finds_both ? n.V : -1,
                          .span_decays = is_diagonal && !reversed ? maps.as<float>() : nullptr});
  compose_spans(context, job);

  sweep.spans = job.spans;
  sweep.initial = job.starts;
  sweep.final = {};
}

/// Splitting does about twice the work, and three times with the rank-one term.
bool suits_split(const Problem& problem, bool has_rank_one_term) {
  const Sequences& all = problem.sequences;
  return problem.averages_at_least(1024) &&
         all.S * problem.H * (has_rank_one_term ? 5 : 3) <= capacity(problem);
}

/// Each sequence has at most two spans beyond its share of those that fill the GPU.
Kept kept_by_split(const Problem& problem, bool has_rank_one_term) {
  const Index map_bytes = problem.H * problem.K * (has_rank_one_term ? problem.V + problem.K : 1) *
                          Index{sizeof(float)};
  Kept kept = kept_by_chunked(problem, has_rank_one_term);
  kept.per_sequence += 2 * map_bytes;
  kept.fixed +=
      (2 + 4L * card(problem.call).multiprocessors / std::max<Index>(1, problem.H)) * map_bytes;
  return kept;
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
