// Reads the tuples of a request. pybind11's accessors and casts count references at every step,
// which a call of a few microseconds notices.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <string_view>

namespace wkvlab::bindings {

/// It lasts as long as the tuple does.
inline pybind11::handle item(pybind11::handle tuple, std::size_t i) {
  PyObject* found = PyTuple_GetItem(tuple.ptr(), static_cast<Py_ssize_t>(i));
  if (found == nullptr) throw pybind11::error_already_set();
  return found;
}

/// It lasts as long as the str does.
inline std::string_view characters(pybind11::handle str) {
  Py_ssize_t size = 0;
  const char* first = PyUnicode_AsUTF8AndSize(str.ptr(), &size);
  if (first == nullptr) throw pybind11::error_already_set();
  return {first, static_cast<std::size_t>(size)};
}

/// For a new tuple, whose entries are each set once.
inline void set_item(const pybind11::tuple& tuple, std::size_t i, pybind11::object value) {
  PyTuple_SET_ITEM(tuple.ptr(), static_cast<Py_ssize_t>(i), value.release().ptr());
}

}  // namespace wkvlab::bindings
