#include "optimized/simd/blocks.hpp"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace wkvlab::simd {
namespace {

template <class To, class From>
To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (!std::is_floating_point_v<From>) {
    return convert<To>(to_float(x));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return to_float16(static_cast<float>(x));
  } else if constexpr (std::is_same_v<To, Bfloat16>) {
    return to_bfloat16(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

template <class From, class To>
void convert_row(const From* from, Index from_stride, To* to, Index to_stride, Index count) {
  if (from_stride == 2 && to_stride == 1) {  // common in a convolution, and it can be vectorized
    for (Index i = 0; i < count; ++i) to[i] = convert<To>(from[2 * i]);
  } else if (from_stride != 1 || to_stride != 1) {
    for (Index i = 0; i < count; ++i) to[i * to_stride] = convert<To>(from[i * from_stride]);
  } else if constexpr (std::is_same_v<To, From>) {
    if (to == from) return;
    // Rows are short, so a call to memcpy would cost more than the copy.
    constexpr Index kLine = kCacheLine / sizeof(To);
    Index i = 0;
    for (; i + kLine <= count; i += kLine) std::memcpy(to + i, from + i, kCacheLine);
    for (; i < count; ++i) to[i] = from[i];
  } else {
    for (Index i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
  }
}

/// Calls visit(data, the stride of the last axis), with the elements' own type.
template <class Visit>
void with_elements(const View& view, Visit visit) {
  const Index stride = view.strides[view.rank - 1];
  switch (view.dtype) {
    case DType::float64:
      return visit(view.as<double>(), stride);
    case DType::float32:
      return visit(view.as<float>(), stride);
    case DType::float16:
      return visit(view.as<Float16>(), stride);
    default:
      return visit(view.as<Bfloat16>(), stride);
  }
}

/// Calls visit(i, first element, stride) for each row of a block.
template <class Visit>
void for_each_row(const Block& block, Visit visit) {
  with_elements(block.view, [&](auto* data, Index stride) {
    for (Index i = 0; i < block.rows; ++i) visit(i, data + block.offset(i), stride);
  });
}

}  // namespace

Block step_block(const View& view, Index batch, Steps steps, Index head, Columns columns) {
  const Index origin = view.rank == 4 ? view.offset(batch, 0, head, columns.first)
                                      : view.offset(batch, 0, columns.first);
  return {view, origin, view.strides[1], std::ssize(steps), columns.count, steps.data()};
}

Block state_block(const View& view, Index state_row, Index head, Index rows, Columns columns) {
  if (view.rank == 4) {
    return {view, view.offset(state_row, head, 0, columns.first), view.strides[2], rows,
            columns.count};
  }
  const Index origin = view.rank == 3 ? view.offset(state_row, 0, columns.first)
                                      : view.offset(state_row, columns.first);
  return {view, origin, view.strides[1], rows, columns.count};
}

Block parameter_block(const View& view, Index head, Columns columns) {
  const Index origin =
      view.rank == 2 ? view.offset(head, columns.first) : view.offset(columns.first);
  return {view, origin, 0, 1, columns.count};
}

template <class T>
void load(const Block& from, Rows<T> to) {
  if (!from.view || from.columns < to.stride) std::fill_n(to.data, from.rows * to.stride, T(0));
  if (!from.view) return;
  for_each_row(from, [&](Index i, const auto* row, Index stride) {
    convert_row(row, stride, to.data + i * to.stride, 1, from.columns);
  });
}

template <class T>
void store(Rows<T> from, const Block& to) {
  if (!to.view) return;
  for_each_row(to, [&](Index i, auto* row, Index stride) {
    convert_row(from.data + i * from.stride, 1, row, stride, to.columns);
  });
}

template void load(const Block&, Rows<float>);
template void load(const Block&, Rows<double>);
template void store(Rows<float>, const Block&);
template void store(Rows<double>, const Block&);

void store_zeros(const Block& to) {
  if (!to.view) return;
  for_each_row(to, [&](Index /*i*/, auto* row, Index stride) {
    if (stride == 1) return void(std::memset(row, 0, to.columns * sizeof(*row)));
    for (Index j = 0; j < to.columns; ++j) row[j * stride] = {};
  });
}

void copy(const Block& from, const Block& to) {
  if (!from.view) return store_zeros(to);
  if (!to.view) return;
  with_elements(from.view, [&](const auto* source, Index source_stride) {
    for_each_row(to, [&](Index i, auto* row, Index stride) {
      convert_row(source + from.offset(i), source_stride, row, stride, to.columns);
    });
  });
}

}  // namespace wkvlab::simd
