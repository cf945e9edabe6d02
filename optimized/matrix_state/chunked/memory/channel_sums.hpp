// The gradient of weights [H,N] that every step uses. Each chunk leaves its own part, and the parts
// are added in a fixed order, so that the bits are the same on every run.
#pragma once

#include "optimized/matrix_state/chunked/memory/chunk.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

class ChannelSums {
 public:
  ChannelSums() = default;
  /// In the forward pass it takes no memory, and does nothing.
  ChannelSums(const Problem& problem, Context& context, Index channels);

  /// Once for each band of each chunk.
  WKVLAB_DEVICE void put(const auto& chunk, int channel, Band x) const {
    if (!chunk.fills(channel, channels_)) chunk.clear_idle(x, channel, channels_);
    with_column_sums(x, [&](int i, float sum) {
      if (channel + i < channels_) part(chunk)[channel + i] = sum;
    });
  }

  WKVLAB_DEVICE float* part(const auto& chunk) const { return part(chunk.slot, chunk.head); }
  WKVLAB_DEVICE float* part(Index slot, Index head) const {
    return parts_ + (slot * heads_ + head) * channels_;
  }

  void add_up(const Context& context, const View& result) const { add_up(context, result, slots_); }
  /// For a kernel that has used only the first slots, since each of its parts has many chunks.
  void add_up(const Context& context, const View& result, Index slots) const;

 private:
  float* parts_ = nullptr;  ///< [slots,H,N]
  Index slots_ = 0, heads_ = 0, channels_ = 0;
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked
