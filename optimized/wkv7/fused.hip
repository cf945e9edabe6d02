// The chunked and split rungs' kernels for the sigmoid form of decay on NVIDIA. They are compiled
// apart from chunked.hip only so that the two can be built side by side.

#include "optimized/wkv7/chunked.hpp"

#if defined(WKVLAB_NVIDIA)
#include "optimized/matrix_state/chunked/fused/kernels.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

template bool try_sweep(const Problem&, Context&, const PlainArrays<Wkv7>&, Sweep&);
template bool try_backward(const Problem&, Context&, const PlainArrays<Wkv7>&, Sweep&);

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
#endif
