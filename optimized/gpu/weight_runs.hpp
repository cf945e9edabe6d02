// Reading a thread's runs of a kernel's per-channel weights, with one wait for them all.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "optimized/gpu/channel_runs.hpp"

namespace wkvlab::WKVLAB_TARGET::runs {

/// How a kernel's weights lie: all in packs of the activations' dtype, or of float, or anyhow.
enum class Packing : std::uint8_t { narrow, wide, none };

/// Some weights may be absent.
inline Packing packing_of(DType activations, std::initializer_list<const View*> weights) {
  const auto are_all = [&](DType dtype) {
    return std::ranges::all_of(weights, [&](const View* view) {
      return !*view || (view->dtype == dtype && has_packed_rows(*view));
    });
  };
  if (are_all(activations)) return Packing::narrow;
  return are_all(DType::float32) ? Packing::wide : Packing::none;
}

/// Calls `read` with the layout of the weights, given that of the activations. It should read them
/// all, since packs that are fetched within one branch are under way together.
template <class Layout, class Read>
WKVLAB_DEVICE auto with_weight_layout(Packing packing, Read read) {
  if constexpr (Layout::kIsPacked) {
    if (packing == Packing::narrow) return read(Layout{});
    if (packing == Packing::wide) return read(PackedLayout<float, Layout::kChannels>{});
  }
  return read(AnyLayout<typename Layout::Sum, Layout::kChannels>{});
}

}  // namespace wkvlab::WKVLAB_TARGET::runs
