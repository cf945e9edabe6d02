// How a chunk's arrays get into shared memory and out of it. Packed rows of bfloat16 move in the
// background. Other layouts are rare, so their loops are kept short rather than fast.
#pragma once

#include "optimized/matrix_state/factored/arguments.hpp"

namespace wkvlab::WKVLAB_TARGET::factored {

/// An array that is known to hold bfloat16, so that no code is compiled for other dtypes.
WKVLAB_DEVICE Array of_bfloat16(Array array) {
  array.dtype = DType::bfloat16;
  return array;
}

/// The same for a state, which is of bfloat16 or float32 unless it is a cotangent.
WKVLAB_DEVICE View of_state_dtype(View view) {
  view.dtype = view.dtype == DType::bfloat16 ? DType::bfloat16 : DType::float32;
  return view;
}

/// Deals the elements of `rows` to the lanes: visit(element, step, exists, its place in the array).
template <int N>
WKVLAB_DEVICE void for_each_element(Rows<N>& rows, const Chunk& chunk, const Array& array,
                                    int first, auto visit) {
  WKVLAB_NO_UNROLL
  for (unsigned i = fresh_lane_index(); i < kTile * N; i += kWaveSize) {
    const auto t = static_cast<int>(i / N);
    const int column = first + static_cast<int>(i % N);
    visit(rows(t, i % N), t, chunk.has(t) && column < array.channels,
          array.element(chunk.row(array, t) + column * array.bytes[3]));
  }
}

/// Starts copying the columns from `first` on of a chunk, and pads them with zeros.
template <int N>
WKVLAB_DEVICE void start_loading(Rows<N>& rows, const Chunk& chunk, const Array& array,
                                 int first = 0) {
  if (__builtin_expect(array.is_packed_as(DType::bfloat16), 1))
    return chunked::ValueTable<Bfloat16, N>{rows, chunk, first, array.channels}.copy_from_packed(
        array);
  for_each_element(rows, chunk, array, first, [&](Bfloat16& x, int t, bool exists, View from) {
    assign(x, exists && chunk.is_active(t) ? load<float>(from, 0) : 0.0F);
  });
}

WKVLAB_DEVICE Band widened(auto group_at) {
  Band x;
  WKVLAB_UNROLL
  for (int g = 0; g < band::kGroups; ++g) {
    const Pieces<Bfloat16, 8> group = {{group_at(g)}};
    WKVLAB_UNROLL
    for (int i = 0; i < 8; ++i) x.in_group(g, i) = widen(group, i);
  }
  return x;
}

template <int N>
WKVLAB_DEVICE Band band_of(Rows<N>& rows, int first) {
  return widened(
      [&](int g) { return rows.group(0, band::row(g), first + band::first_channel(g)); });
}

/// Asks for a chunk's rows, of at most kBytes, to be brought to the cache.
template <int kBytes>
WKVLAB_DEVICE void prefetch_rows([[maybe_unused]] const Chunk& chunk,
                                 [[maybe_unused]] const Array& array) {
#if defined(__CUDA_ARCH__)
  constexpr int kLine = 64;
  const int t = lane_index() / 2;
  const int first = lane_index() % 2 * kLine;
  const int bytes =
      chunk.has(t) ? array.packed_channels * (array.dtype == DType::float32 ? 4 : 2) - first : 0;
  const char* from = chunk.pack(array, t, first / Array::kPackBytes);
  WKVLAB_UNROLL
  for (int byte = 0; byte < kBytes; byte += 2 * kLine) {
    if (byte < bytes) prefetch(from + byte);
  }
#endif
}

/// Stores what the wave has put in `rows` as the columns from `first` on. It is then free again.
template <int N>
WKVLAB_DEVICE void store_rows(Rows<N>& rows, const Chunk& chunk, const Array& array,
                              int first = 0) {
  sync_wave();
  if (__builtin_expect(array.is_packed, 1)) {
    chunked::ValueTable<Bfloat16, N>{rows, chunk, first, array.channels}.copy_to_packed(array);
  } else {
    for_each_element(rows, chunk, array, first, [&](Bfloat16 x, int t, bool exists, View to) {
      if (exists) *to.as<Bfloat16>() = chunk.is_active(t) ? x : Bfloat16{};
    });
  }
  sync_wave();
}

}  // namespace wkvlab::WKVLAB_TARGET::factored
