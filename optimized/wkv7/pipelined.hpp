#pragma once

#include "optimized/wkv7/chunked.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// A call on the chunked or the split rung, with the pipelined sweep wherever that is the faster.
void run_wkv7(const Call& call, Context& context, Planner plan);

template <Planner kPlan>
void run_wkv7(const Call& call, Context& context) {
  run_wkv7(call, context, kPlan);
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
