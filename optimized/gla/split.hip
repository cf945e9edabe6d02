// The split rung: the chunked kernels on spans of time side by side, for calls with few heads.
// optimized/matrix_state/split/ finds how each span maps the state, and composes those maps.

#include "optimized/gla/chunked.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {
namespace {

bool suits(const Call& call) { return suits_split(grouped_problem(call), Gla::kRankOne); }
Kept keeps(const Call& call) { return kept_by_split(grouped_problem(call), Gla::kRankOne); }

const Registration registration(backend(), {.op = "gla",
                                            .run = run_gla<plan_spans>,
                                            .refusal = grouped_refusal,
                                            .suits = suits,
                                            .name = "split",
                                            .rank = 50,
                                            .needs = Hardware::matrix_cores,
                                            .keeps = keeps});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::chunked
