#include "python/bindings/arrays.hpp"

#include <dlfcn.h>
#include <pybind11/gil_safe_call_once.h>
#include <pybind11/numpy.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "python/bindings/dlpack.hpp"
#include "python/bindings/tuples.hpp"
#include "reference/core/error.hpp"

namespace wkvlab::bindings {
namespace {

[[noreturn]] void refuse_dtype(std::string_view name, Label label) {
  throw TypeError(
      text(label.op, ": ", label.argument, " has the unsupported dtype ", name,
           "; expected float64, float32, float16 or bfloat16, or integers for indices"));
}

/// A framework's dtype objects, in the order of DType.
class DTypes {
 public:
  explicit DTypes(py::tuple objects) : objects_(std::move(objects)) {}

  py::handle operator[](DType dtype) const {
    return PyTuple_GET_ITEM(objects_.ptr(), static_cast<int>(dtype));
  }

  DType find(py::handle object, Label label) const {
    for (int i = 0; i < std::ssize(kDTypeNames); ++i) {
      if (object.is((*this)[static_cast<DType>(i)])) return static_cast<DType>(i);
    }
    for (int i = 0; i < std::ssize(kDTypeNames); ++i) {
      if (object.equal((*this)[static_cast<DType>(i)])) return static_cast<DType>(i);
    }
    refuse_dtype(std::string(py::str(object)), label);
  }

 private:
  py::tuple objects_;
};

py::tuple to_tuple(std::span<const Index> shape) {
  py::tuple tuple(shape.size());
  for (std::size_t i = 0; i < shape.size(); ++i) set_item(tuple, i, py::int_(shape[i]));
  return tuple;
}

class NumpyArrays : public Arrays {
 public:
  NumpyArrays() : dtypes_(numpy_dtypes()) {}

  View view(py::handle object, Label label) const override {
    if (object.is_none()) return {};
    const auto array = object.cast<py::array>();
    if (array.ndim() > kMaxRank) check_rank(array.attr("shape"), label);
    View view{.data = const_cast<void*>(array.data()),
              .dtype = dtypes_.find(array.dtype(), label),
              .rank = static_cast<std::int8_t>(array.ndim())};
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = array.shape(axis);
      view.strides[axis] = array.strides(axis) / array.itemsize();
    }
    return view;
  }

  py::object allocate(View& view) const override {
    py::array array(py::reinterpret_borrow<py::dtype>(dtypes_[view.dtype]),
                    std::vector<py::ssize_t>(view.sizes().begin(), view.sizes().end()));
    view.data = array.mutable_data();
    return array;
  }

  py::object upload(py::handle indices, Device /*device*/) const override {
    return py::reinterpret_borrow<py::object>(indices);
  }

  void* stream(Device /*device*/) const override { return nullptr; }

 private:
  static py::tuple numpy_dtypes() {
    py::module_::import("ml_dtypes");  // teaches NumPy the name "bfloat16"
    py::list dtypes;
    for (const std::string_view name : kDTypeNames) dtypes.append(py::dtype(std::string(name)));
    return {dtypes};
  }

  DTypes dtypes_;
};

class DescribedArrays : public Arrays {
 public:
  View view(py::handle object, Label label) const override {
    if (object.is_none()) return {};
    const auto description = object.cast<py::tuple>();
    check_rank(description[0], label);
    std::vector<Index> shape;
    for (const py::handle size : description[0]) shape.push_back(size.cast<Index>());
    return dense_view(nullptr, dtype_named(description[1].cast<std::string_view>(), label), shape,
                      description[2].cast<Device>());
  }

  py::object allocate(View& view) const override {
    return py::make_tuple(to_tuple(view.sizes()), name_of(view.dtype), view.device);
  }

  py::object upload(py::handle indices, Device /*device*/) const override {
    return py::reinterpret_borrow<py::object>(indices);
  }

  void* stream(Device /*device*/) const override { return nullptr; }
};

/// As NumPy does for its own arrays. Faulting in a large one by small pages can take longer than
/// the kernel that fills it.
void ask_for_huge_pages([[maybe_unused]] const View& view) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = Index{2} << 20;
  const auto skipped = static_cast<Index>(-reinterpret_cast<std::uintptr_t>(view.data) % kHugePage);
  const Index bytes = (view.bytes() - skipped) / kHugePage * kHugePage;
  if (view.bytes() >= 2 * kHugePage) madvise(view.as<char>() + skipped, bytes, MADV_HUGEPAGE);
#endif
}

/// Knows tensors only through Python and DLPack, so that one build serves every torch version.
class TorchArrays : public Arrays {
 public:
  TorchArrays(py::tuple dtypes, py::handle dlpack, py::object empty, py::object upload,
              py::object stream)
      : dtypes_(std::move(dtypes)),
        dlpack_(dlpack),
        empty_(std::move(empty)),
        upload_(std::move(upload)),
        stream_(std::move(stream)) {}

  View view(py::handle tensor, Label label) const override {
    if (tensor.is_none()) return {};
    const std::optional<View> quick = dlpack_.view(tensor);
    const View view = quick ? *quick : view_by_attributes(tensor, label);
    if (view.data == nullptr && view.size() > 0) {
      throw ValueError(
          text(label.op, ": ", label.argument, " must hold data, got a tensor with none"));
    }
    return view;
  }

  py::object allocate(View& view) const override {
    std::array<Index, kMaxRank> strides{};  // as torch has them, also around an empty axis
    Index stride = 1;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      strides[axis] = stride;
      stride *= std::max<Index>(view.shape[axis], 1);
    }
    py::object tensor = result_of(PyObject_CallFunctionObjArgs(
        empty_.ptr(), to_tuple(view.sizes()).ptr(),
        to_tuple(std::span(strides).first(view.rank)).ptr(), dtypes_[view.dtype].ptr(),
        py::int_(view.device).ptr(), nullptr));
    view.data = address(call(tensor, data_ptr_));
    if (view.device == kHost) ask_for_huge_pages(view);
    return tensor;
  }

  py::object upload(py::handle indices, Device device) const override {
    return upload_(indices, device);
  }

  void* stream(Device device) const override {
    return device == kHost ? nullptr : address(stream_(device));
  }

  /// torch loads its OpenMP library, if it has one, for all to see.
  const simd::Team* team() const override {
    static const simd::Team openmp{
        reinterpret_cast<decltype(openmp.size)>(dlsym(RTLD_DEFAULT, "omp_get_max_threads")),
        reinterpret_cast<decltype(openmp.run)>(dlsym(RTLD_DEFAULT, "GOMP_parallel"))};
    return openmp.size != nullptr && openmp.run != nullptr ? &openmp : nullptr;
  }

 private:
  static py::object interned(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }

  static py::object result_of(PyObject* result) {
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static py::object call(py::handle object, py::handle method) {
    return result_of(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
  }

  static void* address(py::handle integer) { return PyLong_AsVoidPtr(integer.ptr()); }

  /// The slower way, which also finds out what is wrong with a tensor.
  View view_by_attributes(py::handle tensor, Label label) const {
    const py::object shape = tensor.attr(shape_);
    check_rank(shape, label);
    View view{.data = address(call(tensor, data_ptr_)),
              .dtype = dtypes_.find(tensor.attr(dtype_), label),
              .rank = static_cast<std::int8_t>(PyTuple_GET_SIZE(shape.ptr())),
              .device = device_of(tensor, label)};
    const py::object strides = call(tensor, stride_);
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
      view.strides[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), axis));
    }
    return view;
  }

  /// ROCm builds of torch also call their devices "cuda".
  Device device_of(py::handle tensor, Label label) const {
    if (tensor.attr(is_cuda_).ptr() == Py_True) return call(tensor, get_device_).cast<Device>();
    if (tensor.attr(is_cpu_).ptr() == Py_True) return kHost;
    throw ValueError(text(label.op, ": ", label.argument, " must be on the cpu or on a CUDA or ",
                          "ROCm device, got ", std::string(py::str(tensor.attr("device")))));
  }

  DTypes dtypes_;
  DlpackReader dlpack_;
  py::object empty_, upload_, stream_;
  py::object shape_ = interned("shape"), stride_ = interned("stride"), dtype_ = interned("dtype");
  py::object data_ptr_ = interned("data_ptr"), get_device_ = interned("get_device");
  py::object is_cuda_ = interned("is_cuda"), is_cpu_ = interned("is_cpu");
};

}  // namespace

const Arrays& numpy_arrays() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<NumpyArrays> storage;
  return storage.call_once_and_store_result([] { return NumpyArrays(); }).get_stored();
}

const Arrays& described_arrays() {
  static const DescribedArrays instance;
  return instance;
}

Decay decay_named(std::string_view op, std::string_view name) {
  const auto* found = std::ranges::find(kDecayNames, name);
  if (found != kDecayNames.end()) return static_cast<Decay>(found - kDecayNames.begin());
  std::string known;
  for (const auto form : kDecayNames)
    known += text(known.empty() ? "'" : form == kDecayNames.back() ? " or '" : ", '", form, "'");
  throw ValueError(text(op, ": decay must be ", known, ", got '", name, "'"));
}

DType dtype_named(std::string_view name, Label label) {
  const auto* found = std::ranges::find(kDTypeNames, name);
  if (found == kDTypeNames.end()) refuse_dtype(name, label);
  return static_cast<DType>(found - kDTypeNames.begin());
}

void check_rank(py::handle shape, Label label) {
  if (py::len(shape) <= kMaxRank) return;
  throw ValueError(text(label.op, ": ", label.argument, " must have at most ", kMaxRank,
                        " axes, got shape ",
                        std::string(py::str(py::list(py::reinterpret_borrow<py::object>(shape))))));
}

void bind_arrays(py::module_& module) {
  const py::class_<Arrays> arrays(module, "Arrays");
  py::class_<TorchArrays, Arrays>(module, "TorchArrays")
      .def(py::init<py::tuple, py::handle, py::object, py::object, py::object>(), py::arg("dtypes"),
           py::arg("dlpack"), py::arg("empty"), py::arg("upload"), py::arg("stream"));
  module.attr("NUMPY") = py::cast(&numpy_arrays(), py::return_value_policy::reference);
}

}  // namespace wkvlab::bindings
