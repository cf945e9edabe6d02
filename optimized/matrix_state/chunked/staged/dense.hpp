// Telling one layout from another shows in the staged kernels' time. So they are compiled once more
// for dense bfloat16 heads with no mask, from a copy of their arguments in which those facts are
// constants.
#pragma once

#include "optimized/matrix_state/chunked/staged/key_gradients.hpp"
#include "optimized/matrix_state/chunked/staged/sweep.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::staged {

/// Calls fact(field, value, matters) for each field that a dense call with heads of K fixes. One
/// list serves the host's test and the kernel's constants, so the two cannot differ.
template <int K, class Algebra, class Fact>
WKVLAB_HOST_DEVICE void dense_facts(Heads& heads, PlainArrays<Algebra>& op, Fact fact) {
  fact(heads.K, Index{K}, true);
  fact(heads.V, Index{K}, true);
  fact(heads.sequences.mask.rank, View{}.rank, true);
  fact(op.w_offset.channels, 0, true);
  const std::uint32_t row_packs = op.v.packs[0];
  const std::uint32_t step_packs = op.v.packs[1];
  const auto of = [&](Array& array) {
    const auto exists = static_cast<bool>(array);
    fact(array.is_packed, true, exists);
    fact(array.dtype, DType::bfloat16, exists);
    fact(array.packs[0], row_packs, exists && heads.sequences.B > 1);
    fact(array.packs[1], step_packs, exists);
    fact(array.packs[2], std::uint32_t{K / 8}, exists && heads.H > 1);
  };
  WKVLAB_UNROLL
  for (int key = 0; key < 2 * kPairs<Algebra>; ++key) {
    of(op.key[key]);
    of(op.gradient[key]);
  }
  of(op.decay);
  of(op.v);
  of(op.y);
  of(op.dw);
  of(op.dv);
}

template <int K, class Algebra>
bool is_dense(Heads heads, PlainArrays<Algebra> op) {
  bool holds = true;
  dense_facts<K>(heads, op, [&](auto field, auto value, bool matters) {
    holds &= field == value || !matters;
  });
  return holds;
}

template <class Block, int K, class Pass, class Algebra>
WKVLAB_DEVICE void run_as_dense(Pass pass, PlainArrays<Algebra> op) {
  dense_facts<K>(pass.heads, op, [](auto& field, auto value, bool) { field = value; });
  if constexpr (arch::kHasMatrixCores)
    Block(pass, op, block_shared<typename Block::Shared>()).run();
}

template <class Algebra, int K, bool kReversed>
__global__ void WKVLAB_LAUNCH_BOUNDS(2 * K, K == 64 ? 4 : 1)
    dense_sweep(Sweep sweep, const PlainArrays<Algebra> op) {
  sweep.reversed = kReversed;
  run_as_dense<PairedSweep<Algebra, K>, K>(sweep, op);
}

/// For heads of 64 without the rank-one term, where the arithmetic is least.
template <class Algebra>
__global__ void WKVLAB_LAUNCH_BOUNDS(kSegmentChunks* kBand, 4)
    dense_gradients(const KeyGradients pass, const PlainArrays<Algebra> op) {
  run_as_dense<ChannelBlock<Algebra, false>, 64>(pass, op);
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::staged
