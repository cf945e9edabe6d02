// Which calls the fused kernels take.
#pragma once

#include <algorithm>

#include "optimized/matrix_state/chunked/fused/anchored/backward.hpp"
#include "optimized/matrix_state/chunked/fused/anchored/forward.hpp"
#include "optimized/matrix_state/chunked/fused/choice.hpp"
#include "optimized/matrix_state/chunked/fused/sweep.hpp"
#include "optimized/matrix_state/chunked/fused/tree/backward.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

inline bool are_packed(const std::array<Array, 4>& arrays) {
  return std::ranges::all_of(arrays, [](const Array& array) { return array.is_packed; });
}

template <class Algebra>
bool can_fuse(const Problem& problem, const PlainArrays<Algebra>& op) {
  const int largest_head = (Algebra::kRankOne ? 128 : 64) - (problem.is_precise() ? 64 : 0);
  return (problem.decay == Decay::sigmoid) == Algebra::kRankOne && problem.K <= largest_head &&
         are_packed(op.key) && op.v.is_packed &&
         (op.decay.is_packed_as(op.v.dtype) || op.decay.is_packed_as(DType::float32));
}

/// Some of these blocks need more shared memory than some cards have.
template <class Block, class Op>
bool launch_if_it_fits(const Problem& problem, const Context& context, void (*kernel)(Sweep, Op),
                       Index slices, const Sweep& sweep, const Op& op) {
  constexpr int kBytes = sizeof(typename Block::Shared);
  if (kBytes > card(problem.call).shared_bytes) return false;
  const Index blocks = sweep.rows() * problem.H * slices;
#if defined(WKVLAB_EMULATED)
  launch<typename Block::Shared>(context, kernel, blocks, Block::kThreads, sweep, op);
#else
  if (context.dry_run || blocks == 0) return true;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
        "reserve shared memory");
  kernel<<<blocks, Block::kThreads, kBytes, static_cast<hipStream_t>(context.stream)>>>(sweep, op);
  check(hipGetLastError(), "launch a kernel");
#endif
  return true;
}

template <class Algebra>
bool try_sweep(const Problem& problem, const Context& context, const PlainArrays<Algebra>& op,
               const Sweep& sweep) {
  if (sweep.reversed || sweep.span_decays != nullptr || !can_fuse(problem, op) ||
      !(op.y.is_packed_as(op.v.dtype) || op.y.is_packed_as(DType::float32)))
    return false;
  const auto launch_as = [&]<class Block>(std::type_identity<Block>) {
    return launch_if_it_fits<Block>(problem, context, fused_sweep<Block>,
                                    ceil_div(sweep.columns, problem.K > 64 ? 128 : 64), sweep, op);
  };
  using std::type_identity;
  if constexpr (Algebra::kRankOne) {
    if (problem.is_precise())
      return launch_as(type_identity<SweepBlock<AnchoredChunks, Algebra, float, 64, 1>>{});
    if (problem.K > 64)
      return launch_as(type_identity<SweepBlock<AnchoredChunks, Algebra, Bfloat16, 128, 2>>{});
    return launch_as(type_identity<SweepBlock<AnchoredChunks, Algebra, Bfloat16, 64, 1>>{});
  } else {
    return launch_as(type_identity<SweepBlock<TreeChunks, Algebra, Bfloat16, 64, 1>>{});
  }
}

template <class Algebra>
bool try_backward(const Problem& problem, const Context& context, const PlainArrays<Algebra>& op,
                  const Sweep& sweep) {
  if (!can_fuse(problem, op) || ceil_div(problem.V, 64) != ceil_div(problem.K, 64) ||
      !are_packed(op.gradient) || !op.dv.is_packed || !op.dw.is_packed_as(op.decay.dtype))
    return false;
  const auto launch_as = [&]<class Block>(std::type_identity<Block>) {
    return launch_if_it_fits<Block>(problem, context, fused_backward<Block>, 1, sweep, op);
  };
  using std::type_identity;
  if constexpr (Algebra::kRankOne) {
    if (problem.is_precise())
      return launch_as(type_identity<AnchoredBackward<Algebra, float, 64, 2>>{});
    if (problem.K > 64)
      return launch_as(type_identity<AnchoredBackward<Algebra, Bfloat16, 128, 1>>{});
    return launch_as(type_identity<AnchoredBackward<Algebra, Bfloat16, 64, 1>>{});
  } else {
    return launch_as(type_identity<TreeBackward<Algebra, 64>>{});
  }
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
