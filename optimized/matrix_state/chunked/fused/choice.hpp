// The kernels in this folder are the engine's fastest path, on NVIDIA, for plain arrays in packed
// rows. A block holds a segment of 64 steps in shared memory, and the backward pass is one kernel.
// They leave and read the same trail as the others, so each pass can take whichever is the faster.
//
//   anchored/   for an op with the rank-one term, where its decays are mild
//   tree/       for one with a bonus, at any strength of decay in the raw or log form
#pragma once

#include "optimized/matrix_state/chunked/plain_arrays.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

// Each returns whether it has done all of the work. If it has done some heads, it leaves the others
// selected in `sweep`. They are defined in kernels.hpp, which an op compiles in a file of its own.

template <class Algebra>
bool try_sweep(const Problem& problem, Context& context, const PlainArrays<Algebra>& op,
               Sweep& sweep);

template <class Algebra>
bool try_backward(const Problem& problem, Context& context, const PlainArrays<Algebra>& op,
                  Sweep& sweep);

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
