// Chooses among the engine's kernels. The one file that includes this compiles them for its op.
#pragma once

#include "optimized/matrix_state/chunked/gradients/key_gradients.hpp"
#include "optimized/matrix_state/chunked/plain_arrays.hpp"
#include "optimized/matrix_state/chunked/sweep/sweep.hpp"

#if defined(WKVLAB_NVIDIA)
#include "optimized/matrix_state/chunked/fused/choice.hpp"
#include "optimized/matrix_state/chunked/staged/kernels.hpp"
#endif

namespace wkvlab::WKVLAB_TARGET::chunked {

template <class Op>
inline constexpr bool kIsPlain = std::is_same_v<Op, PlainArrays<typename Op::Algebra>>;

template <class Op>
void KernelsOf<Op>::sweep(Context& context, const Sweep& whole) const {
  Sweep sweep = whole;
  Op op = op_;
  if constexpr (requires { op.skip_outputs(true); }) {
    if (!sweep.has_outputs) op.skip_outputs(sweep.reversed);
  }
#if defined(WKVLAB_NVIDIA)
  if constexpr (kIsPlain<Op>) {
    if (fused::try_sweep(problem_, context, op, sweep)) return;
    if (staged::try_sweep(problem_, context, op, sweep)) return;
  }
#endif
  const auto launch_as = [&]<class T>(T) {
    if constexpr (Op::kLargestHead > 128) {
      if (problem_.K > 128)
        return launch_sweep_of_size<Op, T, 256, 64>(problem_, context, op, sweep);
    }
    if constexpr (Op::kLargestHead > 64) {
      if (problem_.K > 64)
        return launch_sweep_of_size<Op, T, 128, 128>(problem_, context, op, sweep);
    }
    launch_sweep_of_size<Op, T, 64, 64>(problem_, context, op, sweep);
  };
  problem_.is_precise() ? launch_as(float{}) : launch_as(Bfloat16{});
}

template <class Op>
void launch_key_gradients(const Problem& problem, const Context& context, const Op& op,
                          const KeyGradients& pass) {
#if defined(WKVLAB_NVIDIA)
  if constexpr (kIsPlain<Op>) {
    if (staged::try_key_gradients(problem, context, op, pass)) return;
  }
#endif
  const auto launch_as = [&]<class T>(T) {
    launch<typename GradientBlock<Op, T>::Shared>(context, chunked_key_gradients<Op, T>,
                                                  Segments{}.slots(problem.sequences) * problem.H,
                                                  problem.block_threads(), pass, op);
  };
  problem.is_precise() ? launch_as(float{}) : launch_as(Bfloat16{});
}

template <class Op>
void KernelsOf<Op>::key_gradients(Context& context, const KeyGradients& pass) const {
  launch_key_gradients(problem_, context, op_, pass);
  if constexpr (kIsPlain<Op> && Op::Algebra::kBonus) op_.du.add_up(context, problem_.call.d_in.u);
}

template <class Op>
bool KernelsOf<Op>::try_backward([[maybe_unused]] Context& context,
                                 [[maybe_unused]] Sweep& sweep) const {
#if defined(WKVLAB_NVIDIA)
  if constexpr (kIsPlain<Op>) return fused::try_backward(problem_, context, op_, sweep);
#endif
  return false;
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
