// The split rung: the chunked kernels on spans of time side by side, for calls with few heads. A
// span maps the state S to M S + E, and here the rank-one term makes M a full matrix.
// optimized/matrix_state/split/ finds those maps and composes them.

#include "optimized/matrix_state/pipelined/choice.hpp"
#include "optimized/matrix_state/split/split.hpp"
#include "optimized/wkv7/pipelined.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {
namespace {

bool suits(const Call& call) {
  const Problem problem(call);
  return suits_split(problem, Wkv7::kRankOne) &&
         (!pipelined::sets_the_pace(problem) || pipelined::gains_by_splitting(problem));
}

void plan(const Problem& problem, Context& context, const Kernels& kernels, Sweep& sweep) {
  if (!pipelined::sets_the_pace(problem)) return plan_spans(problem, context, kernels, sweep);
  cut_into(pipelined::best_spans(problem), problem, context, kernels, sweep);
}

Kept keeps(const Call& call) { return kept_by_split(Problem(call), Wkv7::kRankOne); }

const Registration registration(backend(), {.op = "wkv7",
                                            .run = run_wkv7<plan>,
                                            .refusal = refusal,
                                            .suits = suits,
                                            .name = "split",
                                            .rank = 50,
                                            .needs = Hardware::matrix_cores,
                                            .keeps = keeps});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::chunked
