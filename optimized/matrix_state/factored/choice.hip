// Which calls the factored rung takes, and for which of them "auto" prefers it.

#include <algorithm>
#include <string>

#include "optimized/matrix_state/factored/arguments.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

std::string refusal(const Call& call) {
  const Sizes& n = call.sizes;
  // Its roundings need enough numbers to average over.
  if (std::min(n.K, n.V) < 32 || std::max(n.K, n.V) > kLargestHead) {
    return text("K and V must be from 32 to ", kLargestHead, ", got ", n.K, " and ", n.V);
  }
  if (decay_form(call) == Decay::factor)
    return "it adds up logarithms, and a decay factor may be zero or negative";
  if (call.dtype != DType::bfloat16 || call.out_dtype.value_or(call.dtype) != DType::bfloat16) {
    return "its inputs and outputs are bfloat16";
  }
  if (call.precision() == Precision::high) return "it has no precision='high'";
  return "";
}

/// The matrix cores have nothing to offer a sequence of a step or two, and in a tiny call the
/// roundings do not average out. A few long sequences are left to the split rung.
bool suits(const Call& call) {
  const Sizes& n = call.sizes;
  const Index cost_of_splitting = call.in.w.rank < 4 ? 5 : n.K > 64 ? 3 : 1;
  const bool is_for_split =
      n.B * n.T >= 4096 * n.S && n.S * n.G * cost_of_splitting <= card(call).multiprocessors;
  return n.B * n.T >= 3 * n.S && n.B * n.T * n.G >= 64 && !is_for_split;
}

}  // namespace wkvlab::WKVLAB_TARGET::factored
