// Compiles the pipelined sweep, which the chunked and the split rung take on NVIDIA when they have
// few heads. The algebra is in chunked.hpp.

#include "optimized/wkv7/pipelined.hpp"

#if defined(WKVLAB_NVIDIA)
#include "optimized/matrix_state/pipelined/kernels.hpp"
#endif

namespace wkvlab::WKVLAB_TARGET::chunked {

void run_wkv7(const Call& call, Context& context, Planner plan) {
  const Problem problem(call);
  const PlainArrays<Wkv7> arrays(problem, context);
#if defined(WKVLAB_NVIDIA)
  run_pass(problem, context, pipelined::PipelinedKernels<Wkv7>(problem, arrays), plan);
#else
  run_pass(problem, context, KernelsOf(problem, arrays), plan);
#endif
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
