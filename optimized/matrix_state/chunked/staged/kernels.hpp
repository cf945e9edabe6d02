// Which calls the staged kernels take. Each function launches one and returns true, or returns
// false.
#pragma once

#include <algorithm>

#include "optimized/matrix_state/chunked/staged/dense.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::staged {

template <class Algebra>
bool can_stage(const Problem& problem, const PlainArrays<Algebra>& op) {
  const auto is_packed = [](const Array& array) { return array.is_packed; };
  return !problem.is_precise() && std::ranges::all_of(op.key, is_packed) && op.decay.is_packed &&
         op.v.is_packed;
}

template <class Algebra, int K>
void launch_paired(const Context& context, const PlainArrays<Algebra>& op, const Sweep& sweep) {
  auto* kernel = sweep.reversed ? paired_sweep<Algebra, K, true> : paired_sweep<Algebra, K, false>;
  if (is_dense<K>(sweep.heads, op))
    kernel = sweep.reversed ? dense_sweep<Algebra, K, true> : dense_sweep<Algebra, K, false>;
  launch<typename PairedSweep<Algebra, K>::Shared>(
      context, kernel, sweep.rows() * sweep.heads.H * ceil_div(sweep.columns, K), 2 * K, sweep, op);
}

template <class Algebra>
bool try_sweep(const Problem& problem, const Context& context, const PlainArrays<Algebra>& op,
               const Sweep& sweep) {
  const Array& outputs = sweep.reversed ? op.dv : op.y;
  if (!can_stage(problem, op) || problem.K > 128 || !outputs.is_packed ||
      outputs.dtype == DType::float16)
    return false;
  (problem.K <= 64 ? launch_paired<Algebra, 64> : launch_paired<Algebra, 128>)(context, op, sweep);
  return true;
}

template <class Algebra>
bool try_key_gradients(const Problem& problem, const Context& context,
                       const PlainArrays<Algebra>& op, const KeyGradients& pass) {
  const auto is_packed = [](const Array& array) { return array.is_packed; };
  if (!can_stage(problem, op) || !std::ranges::all_of(op.gradient, is_packed) || !op.dw.is_packed)
    return false;
  auto* kernel =
      problem.V > 64 ? channel_gradients<Algebra, true> : channel_gradients<Algebra, false>;
  if constexpr (!Algebra::kRankOne) {
    if (is_dense<64>(problem, op)) kernel = dense_gradients<Algebra>;
  }
  launch<typename ChannelBlock<Algebra, false>::Shared>(
      context, kernel, Segments{}.slots(problem.sequences) * problem.H * problem.key_bands(),
      kSegmentChunks * kBand, pass, op);
  return true;
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::staged
