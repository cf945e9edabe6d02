// The chunked rung: 16 steps at a time, on the matrix cores. The algebra is in chunked.hpp, which
// the split rung shares, and this file compiles the engine's kernels for it.

#include "optimized/delta_rule/chunked.hpp"

#include "optimized/matrix_state/chunked/kernels.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

template class KernelsOf<DeltaRuleArrays>;

namespace {

Kept keeps(const Call& call) { return kept_by_chunked(grouped_problem(call), DeltaRule::kRankOne); }

const Registration registration(backend(), {.op = "delta_rule",
                                            .run = run_delta_rule<plan_whole_sequences>,
                                            .refusal = grouped_refusal,
                                            .suits = suits_chunked,
                                            .name = "chunked",
                                            .rank = 40,
                                            .needs = Hardware::matrix_cores,
                                            .keeps = keeps});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::chunked
