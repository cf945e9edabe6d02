// Four neighbouring channels of an array of float32 or of either 16-bit type. Asking for them is
// apart from widening them, so that a short kernel can have all of its loads in flight at once.
#pragma once

#include <cstdint>
#include <string>

#include "optimized/gpu/numbers.hpp"
#include "optimized/gpu/overlap.hpp"
#include "reference/core/op.hpp"

namespace wkvlab::WKVLAB_TARGET {

using Quad = Pack<float, 4>;

/// The quad whose element i is element(i).
template <class Element>
WKVLAB_DEVICE Quad quad_of(Element element) {
  return {{element(0), element(1), element(2), element(3)}};
}

/// The sum of element(i) over a quad.
template <class Element>
WKVLAB_DEVICE float total(Element element) {
  return (element(0) + element(1)) + (element(2) + element(3));
}

/// Four T as they lie in memory.
template <class T>
using QuadOf = Pack<std::uint32_t, sizeof(T)>;

/// Zeros, if the array is null or they are not `wanted`.
template <class T>
WKVLAB_DEVICE QuadOf<T> fetch_quad(const T* array, Index at, bool wanted) {
  QuadOf<T> words{};
  if (wanted && array) {
    words = load_pack<sizeof(T)>(reinterpret_cast<const std::uint32_t*>(array + at));
  }
  return words;
}

template <class T>
WKVLAB_DEVICE Quad widened(const QuadOf<T>& words) {
  if constexpr (std::is_same_v<T, float>) {
    return bits_as<Quad>(words);
  } else {
    return quad_of([&](int i) {
      const std::uint32_t pair = words.at[i / 2];
      if (std::is_same_v<T, Bfloat16>) return bits_as<float>(i % 2 ? pair & ~0xffffU : pair << 16);
      return widen(Float16{static_cast<std::uint16_t>(pair >> (i % 2 * 16))});
    });
  }
}

template <class T>
WKVLAB_DEVICE void store_quad(T* to, const Quad& quad) {
  if constexpr (std::is_same_v<T, float>) {
    store_pack(to, quad);
  } else {
    store_pack<2, std::uint32_t>(
        reinterpret_cast<std::uint32_t*>(to),
        {{narrow_pair<T>(quad.at[0], quad.at[1]), narrow_pair<T>(quad.at[2], quad.at[3])}});
  }
}

/// Why a call is not inference on whole sequences, in arrays that are made of quads; or "".
inline std::string refuse_all_but_quads(const Call& call) {
  if (call.saving || call.pass == Pass::backward) return "it is for decoding, and has no gradient";
  if (call.cu_seqlens || call.mask) return "it takes no cu_seqlens or mask";
  if (call.out_dtype == DType::float64) return "it has no float64";
  for (const auto& field : call.op->inputs) {
    const View& view = call.in[field];
    if (view && view.dtype == DType::float64) return "it has no float64";
    if (view && !has_packed_rows(view)) {
      return text("it needs the rows of ", field.name, " in aligned runs of 16 bytes");
    }
  }
  return "";
}

}  // namespace wkvlab::WKVLAB_TARGET
