// wkv6 has so little arithmetic that telling one layout from another shows in its time. So the
// staged kernels are compiled once more for dense bfloat16 heads of 64 with no mask, from a copy of
// their arguments in which those facts are constants.
#pragma once

#include "optimized/matrix_state/chunked/staged/kernels.hpp"
#include "optimized/wkv6/chunked.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::staged {

inline constexpr int kDenseHead = 64;
using Wkv6Arrays = PlainArrays<Wkv6>;

/// Calls fact(field, value, matters) for each field that a dense call fixes. One list serves the
/// host's test and the kernel's constants, so the two cannot differ.
template <class Fact>
WKVLAB_HOST_DEVICE void dense_facts(Heads& heads, Wkv6Arrays& op, Fact fact) {
  fact(heads.K, Index{kDenseHead}, true);
  fact(heads.V, Index{kDenseHead}, true);
  fact(heads.sequences.mask.rank, View{}.rank, true);
  const std::uint32_t row_packs = op.v.packs[0];
  const std::uint32_t step_packs = op.v.packs[1];
  const auto of = [&](Array& array) {
    const auto exists = static_cast<bool>(array);
    fact(array.is_packed, true, exists);
    fact(array.dtype, DType::bfloat16, exists);
    fact(array.packs[0], row_packs, exists && heads.sequences.B > 1);
    fact(array.packs[1], step_packs, exists);
    fact(array.packs[2], std::uint32_t{kDenseHead / 8}, exists && heads.H > 1);
  };
  of(op.key[Key::r]);
  of(op.key[Key::k]);
  of(op.decay);
  of(op.v);
  of(op.y);
  of(op.gradient[Key::r]);
  of(op.gradient[Key::k]);
  of(op.dw);
  of(op.dv);
}

inline bool is_dense(Heads heads, Wkv6Arrays op) {
  bool holds = true;
  dense_facts(heads, op,
              [&](auto field, auto value, bool matters) { holds &= field == value || !matters; });
  return holds;
}

template <class Block, class Pass>
WKVLAB_DEVICE void run_as_dense(Pass pass, Wkv6Arrays op) {
  dense_facts(pass.heads, op, [](auto& field, auto value, bool) { field = value; });
  if constexpr (arch::kHasMatrixCores)
    Block(pass, op, block_shared<typename Block::Shared>()).run();
}

using DenseSweep = PairedSweep<Wkv6, kDenseHead>;
using DenseGradients = ChannelBlock<Wkv6, false>;

template <bool kReversed>
__global__ void WKVLAB_LAUNCH_BOUNDS(2 * kDenseHead, 4)
    dense_sweep(Sweep sweep, const Wkv6Arrays op) {
  sweep.reversed = kReversed;
  run_as_dense<DenseSweep>(sweep, op);
}

template <class Block>
__global__ void WKVLAB_LAUNCH_BOUNDS(kSegmentChunks* kBand, 4)
    dense_gradients(const KeyGradients pass, const Wkv6Arrays op) {
  run_as_dense<Block>(pass, op);
}

// These two are more specific than the engine's, and its calls find them if this header comes
// first.

inline bool try_sweep(const Problem& problem, const Context& context, const Wkv6Arrays& op,
                      const Sweep& sweep) {
  if (problem.is_precise() || !is_dense(problem, op))
    return try_sweep<Wkv6>(problem, context, op, sweep);
  launch<DenseSweep::Shared>(context, sweep.reversed ? dense_sweep<true> : dense_sweep<false>,
                             sweep.rows() * problem.H, 2 * kDenseHead, sweep, op);
  return true;
}

inline bool try_key_gradients(const Problem& problem, const Context& context, const Wkv6Arrays& op,
                              const KeyGradients& pass) {
  if (problem.is_precise() || !is_dense(problem, op))
    return try_key_gradients<Wkv6>(problem, context, op, pass);
  launch<DenseGradients::Shared>(
      context, dense_gradients<DenseGradients>,
      Segments{}.slots(problem.sequences) * problem.H * problem.key_bands(), kSegmentChunks * kBand,
      pass, op);
  return true;
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::staged
