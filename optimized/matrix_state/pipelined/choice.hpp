// When the pipelined sweep is the faster, and how a call that takes it is best split. Only shapes,
// dtypes and options decide, since the choice of a rung may not depend on more.
#pragma once

#include "optimized/matrix_state/chunked/arguments.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

/// Whether it should run this sweep, if the arrays' layout allows.
bool is_faster(const Problem& problem, const Sweep& sweep);

/// Whether a reversed sweep and the key gradients, side by side over all segments, beat one kernel
/// that finds both and walks each row alone.
bool is_faster_in_two_launches(const Problem& problem, const Sweep& sweep);

/// Whether the two below hold for this call. The split rung's own rule is for the other sweeps.
bool sets_the_pace(const Problem& problem);
bool gains_by_splitting(const Problem& problem);
Segments best_spans(const Problem& problem);

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
