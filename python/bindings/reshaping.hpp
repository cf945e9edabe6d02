// A layer keeps matrices where an op wants heads, and torch takes microseconds to make each view.
// So an input or a cotangent may be the pair (tensor, shape), which means `tensor.view(shape)`, and
// a result may be made in another shape than the op's own.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "python/bindings/arrays.hpp"
#include "python/bindings/tuples.hpp"
#include "reference/core/error.hpp"

namespace wkvlab::bindings {

inline bool is_reshaped(py::handle given) {
  return PyTuple_CheckExact(given.ptr()) && PyTuple_GET_SIZE(given.ptr()) == 2;
}

/// The same memory in that shape, where one size may be -1. None unless it is dense, and fits.
inline std::optional<View> in_shape(const View& view, py::handle shape) {
  const std::size_t rank = py::len(shape);
  if (rank > kMaxRank || !view.is_dense()) return {};
  std::array<Index, kMaxRank> storage{};
  const std::span sizes = std::span(storage).first(rank);
  Index known = 1;
  for (std::size_t i = 0; i < rank; ++i) {
    sizes[i] = item(shape, i).cast<Index>();
    if (sizes[i] != -1) known *= sizes[i];
  }
  if (const auto open = std::ranges::find(sizes, -1); open != sizes.end() && known > 0) {
    *open = view.size() / known;
  }
  if (std::ranges::any_of(sizes, [](Index size) { return size < 0; })) return {};
  const View reshaped = dense_view(view.data, view.dtype, sizes, view.device);
  return reshaped.size() == view.size() ? std::optional(reshaped) : std::nullopt;
}

/// Of an array, or of a pair. Strides, and shapes that do not fit, are left to the tensor itself.
inline View view_of(const Arrays& arrays, py::handle given, Label label) {
  if (!is_reshaped(given)) return arrays.view(given, label);
  const py::handle tensor = item(given, 0);
  const py::handle shape = item(given, 1);
  const View whole = arrays.view(tensor, label);
  if (!whole) return whole;
  const std::optional<View> reshaped = in_shape(whole, shape);
  return reshaped ? *reshaped : arrays.view(tensor.attr("view")(shape), label);
}

/// As Arrays::allocate, but the array has this shape, unless that is None.
inline py::object allocate_in_shape(const Arrays& arrays, View& view, py::handle shape,
                                    Label label) {
  if (shape.is_none()) return arrays.allocate(view);
  std::optional<View> own = in_shape(view, shape);
  if (!own) {
    throw ValueError(text(label.op, ": the result ", label.argument, " of shape ",
                          shape_text(view.sizes()), " cannot be made in shape ",
                          std::string(py::str(shape))));
  }
  py::object array = arrays.allocate(*own);
  view.data = own->data;
  return array;
}

/// The gradient of a pair has the shape of its tensor.
inline py::object allocate_gradient(const Arrays& arrays, View& view, py::handle input,
                                    Label label) {
  if (!is_reshaped(input)) return arrays.allocate(view);
  View own =
      dense_view(nullptr, view.dtype, arrays.view(item(input, 0), label).sizes(), view.device);
  py::object array = arrays.allocate(own);
  view.data = own.data;
  return array;
}

}  // namespace wkvlab::bindings
