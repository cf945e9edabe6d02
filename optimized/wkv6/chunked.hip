// The chunked rung: 16 steps at a time, on the matrix cores. The algebra is in chunked.hpp, which
// the split rung shares, and this file compiles the engine's kernels for it.

#include "optimized/wkv6/chunked.hpp"

#include "optimized/matrix_state/chunked/kernels.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

template class KernelsOf<PlainArrays<Wkv6>>;

namespace {

Kept keeps(const Call& call) { return kept_by_chunked(Problem(call), Wkv6::kRankOne); }

const Registration registration(backend(), {.op = "wkv6",
                                            .run = run_plain<Wkv6, plan_whole_sequences>,
                                            .refusal = refusal,
                                            .suits = suits_chunked,
                                            .name = "chunked",
                                            .rank = 40,
                                            .needs = Hardware::matrix_cores,
                                            .keeps = keeps});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::chunked
