// The kernels in this folder are the engine's fastest path: on NVIDIA, for an op with the rank-one
// term and the sigmoid form of decay, on plain arrays in packed rows. They leave and read the same
// trail as the others. Each function launches one and returns true, or returns false.
#pragma once

#include "optimized/matrix_state/chunked/plain_arrays.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

// Defined in kernels.hpp, which an op compiles in a file of its own.

template <class Algebra>
bool try_sweep(const Problem& problem, const Context& context, const PlainArrays<Algebra>& op,
               const Sweep& sweep);

template <class Algebra>
bool try_backward(const Problem& problem, const Context& context, const PlainArrays<Algebra>& op,
                  const Sweep& sweep);

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
