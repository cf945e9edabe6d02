// λ for the kernels that multiply by it at every step.
#pragma once

#include <type_traits>

#include "optimized/gpu/vendor.hpp"
#include "reference/wkv4/log_decay.hpp"

namespace wkvlab::WKVLAB_TARGET {

/// `decay_factor`, but rounded to the nearest float near 1. A GPU's own exponential is off by up to
/// two units in the last place, and a state that hardly decays multiplies that by its age.
template <class Sum>
WKVLAB_DEVICE Sum nearest_decay_factor(Decay form, Sum w) {
  if (std::is_same_v<Sum, double> || form == Decay::factor) return decay_factor(form, w);
  const Sum x = wkv4::log_decay(form, w);
  const Sum series = 1 + x * (1 + x * (Sum{1} / 2 + x * (Sum{1} / 6 + x * (Sum{1} / 24))));
  const Sum power = std::exp(x);
  return std::abs(x) < Sum{1} / 32 ? series : power;
}

}  // namespace wkvlab::WKVLAB_TARGET
