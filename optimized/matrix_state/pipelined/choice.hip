#include "optimized/matrix_state/pipelined/choice.hpp"

#include <algorithm>
#include <cmath>

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {
namespace {

#if defined(WKVLAB_NVIDIA)
constexpr bool kIsCompiled = true;
#else
constexpr bool kIsCompiled = false;
#endif

/// A shorter sequence is over before the pipeline has done much more than fill.
constexpr Index kShortest = 192;

bool takes(const Problem& problem) {
  if (!problem.averages_at_least(kShortest)) return false;
  const DType y = problem.call.out_dtype.value_or(problem.call.dtype);
  return kIsCompiled && !problem.is_precise() && problem.K % 8 == 0 && problem.V % 8 == 0 &&
         (y == DType::bfloat16 || y == DType::float32);
}

Index multiprocessors(const Problem& problem) { return card(problem.call).multiprocessors; }

/// Of 64 columns, which is as many as a block takes with its outputs.
Index slices(const Problem& problem, Index rows) {
  return rows * problem.H * ceil_div(problem.V, 64);
}

/// Microseconds, as measured on an H100.
struct Pace {
  double whole;      ///< For a chunk of a sequence that is not split.
  double split;      ///< For a chunk of a span, in both of its sweeps.
  double composing;  ///< For a span.
};
constexpr double kTwoMoreLaunches = 21;

Pace pace_of(const Problem& problem) {
  return problem.K <= 64 ? Pace{0.6, 1.55, 1.7} : Pace{2.9, 8.7, 23};
}

double chunks(Index steps) { return static_cast<double>(steps) / kChunkSteps; }

}  // namespace

/// A block has a multiprocessor to itself. Once the blocks must take turns, the sweeps that share
/// one among several heads catch up, except for heads over 128.
bool is_faster(const Problem& problem, const Sweep& sweep) {
  if (!takes(problem)) return false;
  if (problem.K > 128) return true;
  // So too for spans, unless the fused sweep is sure to take them.
  const bool is_fusable = sweep.has_outputs && problem.decay == Decay::sigmoid;
  if (sweep.spans.length > 0 && sets_the_pace(problem) && !is_fusable) return true;
  // No fused sweep runs in reverse, and the staged one takes no advantage of mild decays.
  if (sweep.reversed && problem.K <= 64 && problem.decay == Decay::sigmoid) return true;
  return sweep.rows() * problem.H * ceil_div(sweep.columns, 64) <= multiprocessors(problem);
}

bool is_faster_in_two_launches(const Problem& problem, const Sweep& sweep) {
  return takes(problem) && 5 * slices(problem, sweep.rows()) <= 4 * multiprocessors(problem);
}

/// Spans of heads of 128 go to the fused kernels, which prepare their keys only once.
bool sets_the_pace(const Problem& problem) {
  return takes(problem) && (problem.K > 128 || (problem.K <= 64 && problem.V <= 64));
}

/// The host cannot see the lengths of packed sequences, and one of them may fill most of its row.
bool gains_by_splitting(const Problem& problem) {
  const Sequences& all = problem.sequences;
  const Index length = best_spans(problem).length;
  const Index spans = ceil_div(all.T, length);
  const Index turns = ceil_div(slices(problem, all.B * spans), multiprocessors(problem));
  const Pace pace = pace_of(problem);
  const double split = pace.split * chunks(turns * length) +
                       pace.composing * static_cast<double>(spans) + kTwoMoreLaunches;
  return split < pace.whole * chunks(all.T);
}

/// One block for each multiprocessor, unless composing the spans would take over. Long spans are
/// halved once or twice, since the fused kernels want two blocks on each, and the forward one four.
Segments best_spans(const Problem& problem) {
  const Index T = problem.sequences.T;
  const Index fitting =
      multiprocessors(problem) / std::max<Index>(1, slices(problem, problem.sequences.B));
  Index length = ceil_div(T, std::max<Index>(2, fitting));
  if (fitting >= 2 && problem.K <= 64)
    length = ceil_div(length, length >= 8192 ? 4 : length >= 2048 ? 2 : 1);
  const Pace pace = pace_of(problem);
  const double balanced = kChunkSteps * std::sqrt(chunks(T) * pace.composing / pace.split);
  length = std::max(length, static_cast<Index>(balanced) + 1);
  constexpr Index kUnit = Segments::kCheckpointSteps;
  return {.length = ceil_div(length, kUnit) * kUnit};
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
