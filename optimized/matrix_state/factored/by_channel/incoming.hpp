// A band of q, k and w on its way from device memory. It waits in shared memory, since registers
// are scarce. Each lane copies just what it will read, so no lane waits for another.
#pragma once

#include "optimized/matrix_state/factored/memory.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

class IncomingBand {
 public:
  /// It is complete after finish_copies(). `chunk` is at the value head, and `of_keys` at its
  /// keys'.
  WKVLAB_DEVICE void start(const Keys& keys, const Chunk& chunk, const Chunk& of_keys, int first) {
    forget_memory();  // what was here has been read
    const Array& w = keys.w_by_channel;
    if (__builtin_expect(!(keys.q.is_packed && keys.k.is_packed && w.is_packed), 0))
      return gather(keys, chunk, of_keys, first);
    Chunk::for_each_group(first, [&](int g, int t, unsigned channel) {
      const bool wanted = chunk.is_active(t) & (static_cast<int>(channel) < w.channels);
      start_copy(&own(kQ, g), of_keys.pack(keys.q, t, channel / 8), wanted);
      start_copy(&own(kA, g), of_keys.pack(keys.k, t, channel / 8), wanted);
      const char* from = chunk.pack(w, t, channel / (is_wide(keys) ? 4 : 8));
      start_copy(&own(kW, g), from, wanted);
      if (is_wide(keys)) start_copy(&own(kW + 1, g), from + sizeof(Words), wanted);
    });
  }

  WKVLAB_DEVICE Band key(Reader key) { return narrow_band(key); }

  WKVLAB_DEVICE Band w(const Keys& keys) {
    if (!is_wide(keys)) return narrow_band(kW);
    Band x;
    WKVLAB_UNROLL
    for (int i = 0; i < 2 * band::kGroups; ++i) {
      const Words words = own(kW + i % 2, i / 2);
      WKVLAB_UNROLL
      for (int n = 0; n < 4; ++n) x.in_group(i / 2, i % 2 * 4 + n) = bits_as<float>(words.at[n]);
    }
    return x;
  }

 private:
  using Words = chunked::Words;
  static constexpr int kW = 2;  ///< After the keys. In float32 it takes two places.

  static WKVLAB_DEVICE bool is_wide(const Keys& keys) {
    return keys.w_by_channel.dtype == DType::float32;
  }

  WKVLAB_DEVICE Words& own(int place, int group) { return words_[place][group][pinned_lane()]; }

  WKVLAB_DEVICE Band narrow_band(int place) {
    return widened([&](int g) { return own(place, g); });
  }

  /// For the rare layouts, 16 bits at a time.
  WKVLAB_DEVICE void gather(const Keys& keys, const Chunk& chunk, const Chunk& of_keys, int first) {
    const auto bits = [&](const Chunk& at, const Array& array, int t, int channel, int half) {
      const bool wanted = chunk.is_active(t) && channel < array.channels;
      return *chunked::or_zeros<std::uint16_t>(
          wanted, at.row(array, t) + channel * array.bytes[3] + Index{2} * half);
    };
    WKVLAB_NO_UNROLL
    for (int i = 0; i < 8 * band::kGroups; ++i) {
      const int g = i / 8;
      const auto put = [&](int place, int at, std::uint16_t x) {
        reinterpret_cast<std::uint16_t*>(&own(place + at / 8, g))[at % 8] = x;
      };
      const int t = band::row(g);
      const int channel = first + band::first_channel(g) + i % 8;
      put(kQ, i % 8, bits(of_keys, keys.q, t, channel, 0));
      put(kA, i % 8, bits(of_keys, keys.k, t, channel, 0));
      put(kW, i % 8 * (is_wide(keys) ? 2 : 1), bits(chunk, keys.w_by_channel, t, channel, 0));
      if (is_wide(keys)) put(kW, i % 8 * 2 + 1, bits(chunk, keys.w_by_channel, t, channel, 1));
    }
    forget_memory();
  }

  alignas(kBankRow) Words words_[kW + 2][band::kGroups][kWaveSize];
};

}  // namespace wkvlab::WKVLAB_TARGET::factored
