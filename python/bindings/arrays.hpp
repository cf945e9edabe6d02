#pragma once

#include <pybind11/pybind11.h>

#include <string_view>

#include "optimized/simd/threads.hpp"
#include "reference/core/call.hpp"

namespace wkvlab::bindings {

namespace py = pybind11;

/// Names an argument in an error message.
struct Label {
  std::string_view op, argument;
};

/// One kind of Python array: how to see one as a View, and how to make one. Nothing is copied.
class Arrays {
 public:
  virtual ~Arrays() = default;

  /// None gives an absent view.
  virtual View view(py::handle array, Label label) const = 0;

  /// A new array with this dense view's shape, dtype and device. Sets the view's data.
  virtual py::object allocate(View& view) const = 0;

  /// A copy on `device` of a NumPy array of indices.
  virtual py::object upload(py::handle indices, Device device) const = 0;

  /// The stream on which work for `device` belongs.
  virtual void* stream(Device device) const = 0;

  /// The threads with which these arrays' library works on the host, if they can be borrowed.
  virtual const simd::Team* team() const { return nullptr; }
};

const Arrays& numpy_arrays();

/// Tuples of (shape, dtype name, device) that stand for dense arrays while a framework traces.
const Arrays& described_arrays();

/// Throws ValueError for a name that is no Decay's.
Decay decay_named(std::string_view op, std::string_view name);

/// Throws TypeError for a name that is no DType's.
DType dtype_named(std::string_view name, Label label);

/// Throws ValueError for an array with more axes than a View has.
void check_rank(py::handle shape, Label label);

void bind_arrays(py::module_& module);
void bind_calls(py::module_& module);
void bind_cpu(py::module_& module);
void bind_registry(py::module_& module);
void bind_xla(py::module_& module);

}  // namespace wkvlab::bindings
