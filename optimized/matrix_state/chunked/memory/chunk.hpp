// 16 steps of one head, and how a wave moves their bands between device memory and its registers:
// in wide accesses where an array's layout allows, and one element at a time where not.
#pragma once

#include "optimized/gpu/band.hpp"
#include "optimized/gpu/copy.hpp"
#include "optimized/matrix_state/chunked/arguments.hpp"
#include "optimized/matrix_state/chunked/memory/array.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

using Words = Pack<std::uint32_t, 4>;

/// A band as it came from memory. Converting it would wait for the load, so that is done apart.
struct Fetched {
  Words groups[band::kGroups];
};

/// The same for an array of any dtype. A 16-bit one leaves the second words unused.
struct FetchedAny {
  Words first[band::kGroups], second[band::kGroups];
};

/// `from`, or else somewhere that holds zeros, so that a load needs no branch.
template <class Element>
WKVLAB_DEVICE const Element* or_zeros(bool wanted, const char* from) {
  static constexpr Words kZeros{};
  return static_cast<const Element*>(wanted ? static_cast<const void*>(from) : &kZeros);
}

// These two are spelled out for nvcc, which would branch around each access and work out its whole
// address there, and which splits a plain store of 16 bytes into four.

/// Zeros, unless `wanted`.
WKVLAB_DEVICE Words load_words_if(bool wanted, const char* from) {
#if defined(__CUDA_ARCH__)
  Words words{};
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
      "@wanted ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.at[0]), "+r"(words.at[1]), "+r"(words.at[2]), "+r"(words.at[3])
      : "l"(from), "r"(static_cast<int>(wanted))
      : "memory");
  return words;
#else
  return *or_zeros<Words>(wanted, from);
#endif
}

/// Stores zeros in their place unless `keep`.
WKVLAB_DEVICE void store_words_if(bool wanted, char* to, Words words, bool keep) {
#if defined(__CUDA_ARCH__)
  asm volatile(
      "{ .reg .pred kept, cleared; setp.ne.b32 kept, %5, 0; setp.ne.b32 cleared, %6, 0;"
      "@kept st.global.v4.b32 [%0], {%1, %2, %3, %4};"
      "@cleared st.global.v4.b32 [%0], {0, 0, 0, 0}; }" ::"l"(to),
      "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3]),
      "r"(static_cast<int>(wanted && keep)), "r"(static_cast<int>(wanted && !keep))
      : "memory");
#else
  WKVLAB_UNROLL
  for (std::uint32_t& word : words.at) word = keep ? word : 0;
  if (wanted) *reinterpret_cast<Words*>(to) = words;
#endif
}

/// Lets a rolled loop walk an array without indexing it, which would push it out of the registers.
template <class Element, int N>
WKVLAB_DEVICE Element shift_in(Element (&x)[N], Element last) {
  const Element first = x[0];
  WKVLAB_UNROLL
  for (int i = 1; i < N; ++i) x[i - 1] = x[i];
  x[N - 1] = last;
  return first;
}

// For the rare layouts: `count` of 8 elements, one at a time, in loops that stay rolled.

using Eight = Pack<float, 8>;

WKVLAB_DEVICE Words gather_bits(const char* from, Index stride, int count) {
  Words words{};
  WKVLAB_NO_UNROLL
  for (int i = 0; i < 8; i += 2, from += 2 * stride) {
    const std::uint32_t low = *or_zeros<std::uint16_t>(i < count, from);
    const std::uint32_t high = *or_zeros<std::uint16_t>(i + 1 < count, from + stride);
    shift_in(words.at, low | high << 16);
  }
  return words;
}

WKVLAB_DEVICE Eight gather(char* from, Index stride, DType dtype, int count) {
  Eight x{};
  WKVLAB_NO_UNROLL
  for (int i = 0; i < 8; ++i, from += stride)
    shift_in(x.at, i < count ? load<float>({.data = from, .dtype = dtype}, 0) : 0);
  return x;
}

/// Stores zeros in their place unless `keep`.
WKVLAB_DEVICE void scatter(char* to, Index stride, DType dtype, int count, Eight x, bool keep) {
  WKVLAB_NO_UNROLL
  for (int i = 0; i < 8 && i < count; ++i, to += stride) {
    const float next = shift_in(x.at, 0.0F);
    store({.data = to, .dtype = dtype}, 0, keep ? next : 0.0F);
  }
}

/// T is the precision of the kernel's operands. If that is Bfloat16, so are the activations.
/// Every lane of the wave must reach each call. Steps that are masked or past the end, and channels
/// past the end, are read as zeros; masked steps are written as zeros.
template <class T>
struct Chunk {
  unsigned batch;
  Index step;
  unsigned head;
  Index slot;       ///< Its number among the chunks of all sequences.
  unsigned exists;  ///< Bit t is set if step t is not past the end of the sequence,
  unsigned active;  ///< and here if it is not masked either.

  /// The chunk that starts at step `first` of a sequence, which may be past its end. `first_slot`
  /// is that of the sequence's first chunk.
  static WKVLAB_DEVICE Chunk at(const Sequences& all, const Sequence& sequence, Index first_slot,
                                Index head, Index first) {
    const Index steps = sequence.length - first;
    const unsigned exists = steps >= kTile ? 0xffff : steps <= 0 ? 0 : (1U << steps) - 1;
    unsigned active = exists;
    if (__builtin_expect(static_cast<bool>(all.mask), 0)) {
      const int t = pinned_lane();
      active = static_cast<unsigned>(
          ballot(t < kTile && t < steps && all.is_active(sequence, first + t)));
    }
    const Index slot = first_slot + static_cast<Index>(static_cast<std::uint64_t>(first) / kTile);
    return {uniform(static_cast<unsigned>(sequence.batch)),
            uniform(sequence.begin + first),
            uniform(static_cast<unsigned>(head)),
            uniform(slot),
            uniform(exists),
            uniform(active)};
  }

  WKVLAB_DEVICE Chunk at_head(Index other) const {
    return {batch, step, uniform(static_cast<unsigned>(other)), slot, exists, active};
  }
  WKVLAB_DEVICE bool has(int t) const { return (exists >> t & 1U) != 0; }
  WKVLAB_DEVICE bool is_active(int t) const { return (active >> t & 1U) != 0; }

  /// Whether the band from `channel` on, of `channels` in all, has nothing but active elements.
  WKVLAB_DEVICE bool fills(int channel, Index channels) const {
    return active == 0xffff && channel + kBand <= channels;
  }

  /// Sets the other elements to zero.
  WKVLAB_DEVICE void clear_idle(Band& x, int channel, Index channels) const {
    WKVLAB_UNROLL
    for (int g = 0; g < band::kGroups; ++g) {
      const int count = is_active(band::row(g))
                            ? static_cast<int>(channels) - channel - band::first_channel(g)
                            : 0;
      WKVLAB_UNROLL
      for (int i = 0; i < 8; ++i) x.in_group(g, i) = i < count ? x.in_group(g, i) : 0;
    }
  }

  WKVLAB_DEVICE char* row(const Array& array, int t) const {
    return array.data +
           (batch * array.bytes[0] + head * array.bytes[2] + (step + t) * array.bytes[1]);
  }

  /// Pack i of a row of an array that is packed.
  WKVLAB_DEVICE char* pack(const Array& array, int t, unsigned i) const {
    const unsigned offset = batch * array.packs[0] + head * array.packs[2] + i +
                            (static_cast<unsigned>(step) + t) * array.packs[1];
    return array.data + Index{static_cast<int>(offset)} * Array::kPackBytes;
  }

  /// Calls visit(group, row, channel) for each of this lane's groups of the band.
  template <class Visit>
  static WKVLAB_DEVICE void for_each_group(int channel, Visit visit) {
    WKVLAB_UNROLL
    for (int g = 0; g < band::kGroups; ++g)
      visit(g, band::row(g), channel + band::first_channel(g));
  }

  /// Of an activation.
  WKVLAB_DEVICE Fetched fetch(const Array& array, int channel) const {
    Fetched x{};
    for_each_group(channel, [&](int g, int t, int first) {
      x.groups[g] = load_words_if(is_packed_at(array, t, first), pack(array, t, first / 8U));
    });
    if (__builtin_expect(array.is_packed, 1)) return x;
    for_each_group(channel, [&](int g, int t, int first) {
      x.groups[g] = gather_bits(element(array, t, first), array.bytes[3],
                                is_active(t) ? array.channels - first : 0);
    });
    return x;
  }

  WKVLAB_DEVICE FetchedAny fetch_any(const Array& array, int channel) const {
    FetchedAny x{};
    const bool is_wide = array.dtype == DType::float32;
    for_each_group(channel, [&](int g, int t, int first) {
      const char* from = pack(array, t, first / 8U * (is_wide ? 2 : 1));
      x.first[g] = load_words_if(is_packed_at(array, t, first), from);
      x.second[g] = load_words_if(is_packed_at(array, t, first) && is_wide, from + 16);
    });
    if (__builtin_expect(array.is_packed, 1)) return x;
    for_each_group(channel, [&](int g, int t, int first) {
      const Eight wide = gather(element(array, t, first), array.bytes[3], array.dtype,
                                is_active(t) ? array.channels - first : 0);
      WKVLAB_UNROLL
      for (int i = 0; i < 4; ++i) {
        x.first[g].at[i] = bits_as<std::uint32_t>(wide.at[i]);
        x.second[g].at[i] = bits_as<std::uint32_t>(wide.at[i + 4]);
      }
    });
    return x;
  }

  WKVLAB_DEVICE Band widen(const Array& array, const Fetched& x) const {
    if (kPieces<T> == 2 && array.dtype == DType::float16) return widen_as<Float16>(x.groups);
    return widen_as<Bfloat16>(x.groups);
  }

  WKVLAB_DEVICE Band widen(const Array& array, const FetchedAny& x) const {
    if (array.is_packed_as(DType::bfloat16)) return widen_as<Bfloat16>(x.first);
    if (array.is_packed_as(DType::float16)) return widen_as<Float16>(x.first);
    Band wide;
    WKVLAB_UNROLL
    for (int i = 0; i < 4 * band::kGroups; ++i) {
      wide.in_group(i / 4, i % 4) = bits_as<float>(x.first[i / 4].at[i % 4]);
      wide.in_group(i / 4, i % 4 + 4) = bits_as<float>(x.second[i / 4].at[i % 4]);
    }
    return wide;
  }

  WKVLAB_DEVICE Band load(const Array& array, int channel) const {
    return widen(array, fetch_any(array, channel));
  }

  WKVLAB_DEVICE void store(const Array& array, int channel, const Band& x) const {
    if (__builtin_expect(array.is_packed_as(DType::bfloat16), 1))
      return store_packed<Bfloat16>(array, channel, x);
    if (array.is_packed_as(DType::float32)) return store_packed<float>(array, channel, x);
    if (kPieces<T> == 2 && array.is_packed) return store_packed<Float16>(array, channel, x);
    for_each_group(channel, [&](int g, int t, int first) {
      Eight group;
      WKVLAB_UNROLL
      for (int i = 0; i < 8; ++i) group.at[i] = x.in_group(g, i);
      scatter(element(array, t, first), array.bytes[3], array.dtype,
              has(t) ? array.channels - first : 0, group, is_active(t));
    });
  }

  /// Of an array [B,T,H].
  WKVLAB_DEVICE PerStep load_steps(const Array& array) const {
    PerStep x;
    WKVLAB_UNROLL
    for (int i = 0; i < band::kRows; ++i) {
      const int t = band::row(i);
      x.at[i] = array && is_active(t) ? load_one(array, row(array, t)) : 0;
    }
    return x;
  }

  WKVLAB_DEVICE void store_steps(const Array& array, const PerStep& x) const {
    if (!array || band::first_channel(0) != 0) return;
    WKVLAB_UNROLL
    for (int i = 0; i < band::kRows; ++i)
      store_one(array, row(array, band::row(i)), band::row(i), x.at[i]);
  }

  /// One element of step t, at `to`.
  WKVLAB_DEVICE void store_one(const Array& array, char* to, int t, float x) const {
    if (has(t)) WKVLAB_TARGET::store(array.element(to), 0, is_active(t) ? x : 0.0F);
  }

  /// A hint that these rows will be read soon.
  WKVLAB_DEVICE void prefetch([[maybe_unused]] const Array& array) const {
#if defined(__CUDA_ARCH__)
    const int t = lane_index() / 2;
    const int packs = has(t) ? array.packed_channels / (array.dtype == DType::float32 ? 4 : 8) : 0;
    WKVLAB_NO_UNROLL
    for (int i = lane_index() % 2 * 4; i < packs; i += 8)
      WKVLAB_TARGET::prefetch(pack(array, t, i));
#endif
  }

  WKVLAB_DEVICE void prefetch(const Array& first, const Array& second, const auto&... more) const {
    prefetch(first);
    prefetch(second, more...);
  }

 private:
  static WKVLAB_DEVICE float load_one(const Array& array, char* from) {
    return WKVLAB_TARGET::load<float>(array.element(from), 0);
  }

  WKVLAB_DEVICE char* element(const Array& array, int t, int channel) const {
    return row(array, t) + channel * array.bytes[3];
  }

  WKVLAB_DEVICE bool is_packed_at(const Array& array, int t, int channel) const {
    return is_active(t) & (channel < array.packed_channels);
  }

  template <class Narrow>
  static WKVLAB_DEVICE Band widen_as(const Words (&groups)[band::kGroups]) {
    Band wide;
    WKVLAB_UNROLL
    for (int i = 0; i < 8 * band::kGroups; ++i) {
      const std::uint32_t pair = groups[i / 8].at[i % 8 / 2];
      float& x = wide.in_group(i / 8, i % 8);
      if constexpr (std::is_same_v<Narrow, Bfloat16>) {
        x = bits_as<float>(i % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
      } else {
        x = WKVLAB_TARGET::widen(Narrow{static_cast<std::uint16_t>(pair >> i % 2 * 16)});
      }
    }
    return wide;
  }

  template <class Element>
  WKVLAB_DEVICE void store_packed(const Array& array, int channel, const Band& x) const {
    constexpr int kSize = sizeof(Element);
    for_each_group(channel, [&](int g, int t, int first) {
      WKVLAB_UNROLL
      for (int part = 0; part < kSize / 2; ++part) {
        Words words;
        WKVLAB_UNROLL
        for (int i = 0; i < 4; ++i) {
          if constexpr (kSize == 4) {
            words.at[i] = bits_as<std::uint32_t>(x.in_group(g, 4 * part + i));
          } else {
            words.at[i] = narrow_pair<Element>(x.in_group(g, 2 * i), x.in_group(g, 2 * i + 1));
          }
        }
        store_words_if(has(t) && first < array.channels,
                       pack(array, t, first / 8U * (kSize / 2)) + 16 * part, words, is_active(t));
      }
    });
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked
