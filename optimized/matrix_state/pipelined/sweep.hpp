// The sweep as a pipeline, for calls with too few heads to fill the GPU. The other sweeps wait for
// each chunk's keys to be decayed, scored and inverted, and hide that behind other heads. None of
// it depends on the state, so here one head has a multiprocessor to itself:
//
//   preparing waves (preparer.hpp)   take chunks in turn, so that several are under way at once
//   a ring of slots (slot.hpp)       holds the prepared chunks in shared memory
//   carrying waves (carrier.hpp)     take them in order, and do only what needs the state
//
// It is for NVIDIA, an op with the rank-one term, and plain bfloat16 arrays in packed rows. It
// leaves the same trail as the other sweeps.
#pragma once

#include "optimized/gpu/bounds.hpp"
#include "optimized/matrix_state/pipelined/carrier.hpp"
#include "optimized/matrix_state/pipelined/preparer.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::pipelined {

template <class Algebra, class Shape>
__global__ void WKVLAB_LAUNCH_BOUNDS(Shape::kThreads, 1)
    pipelined_sweep(WKVLAB_BY_VALUE const Sweep sweep,
                    WKVLAB_BY_VALUE const PlainArrays<Algebra> op) {
  if constexpr (arch::kHasMatrixCores) {
    auto& ring = block_shared<Ring<Algebra, Shape>>();
    const Walk<T, Shape::kColumns, 1, 1> walk(sweep);
    if (walk.is_idle()) return;
    const int thread = thread_index();
    if (thread < Shape::kSlots) {
      if (Shape::kTeam > 1) ring.scored[thread].expect(Shape::kTeam - 1);
      ring.filled[thread].expect(1);
      ring.carried[thread].expect(Shape::kCarriers);
    }
    if (op.w_offset && thread < Shape::K)
      ring.w_offsets[thread] = op.element(op.w_offset, walk.head, thread);
    __syncthreads();
    if (walk.wave < Shape::kCarriers) {
      Carrier<Algebra, Shape>(walk, op, ring).run();
    } else {
      Preparer<Algebra, Shape>(walk, op, ring).run();
    }
  }
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked::pipelined
