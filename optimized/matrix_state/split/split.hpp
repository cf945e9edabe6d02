#pragma once

#include "optimized/matrix_state/chunked/passes.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// `plan_spans`, with spans of the caller's choice. Their length is a multiple of a checkpoint's,
/// and they are no more than `kept_by_split` allows for.
void cut_into(Segments spans, const Problem& problem, Context& context, const Kernels& kernels,
              Sweep& sweep);

}  // namespace wkvlab::WKVLAB_TARGET::chunked
