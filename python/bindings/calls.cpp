// Turns a Python request (see wkvlab/core/request.py) into a Call, allocates its results and runs
// it.

#include <pybind11/numpy.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "optimized/runtime/backend.hpp"
#include "optimized/runtime/memory.hpp"
#include "optimized/runtime/run.hpp"
#include "python/bindings/arrays.hpp"
#include "python/bindings/reshaping.hpp"
#include "python/bindings/tuples.hpp"
#include "reference/core/check.hpp"
#include "reference/core/check_indices.hpp"

namespace wkvlab::bindings {
namespace {

/// Lets other Python threads run. Before 3.14, an interpreter that is exiting unwinds any daemon
/// thread that asks for the GIL, which through pybind11's own guard aborts the process. Here the
/// thread sleeps until the process is gone, as it does from 3.14 on.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

class BoundCall {
 public:
  /// The request must outlive it.
  BoundCall(const Arrays& arrays, const py::tuple& request)
      : arrays_(arrays), inputs_(item(request, 1)), indices_(item(request, 2)) {
    const Op& op = find_op(characters(item(request, 0)));
    call.op = &op;
    for (std::size_t i = 0; i < op.inputs.size(); ++i) {
      call.in[op.inputs[i]] = view_of(arrays, item(inputs_, i), {op.name, op.inputs[i].name});
    }
    for (std::size_t i = 0; i < op.indices.size(); ++i) {
      const py::handle array = item(indices_, i);
      if (array.is_none()) continue;
      const Arrays& kind = py::isinstance<py::array>(array) ? numpy_arrays() : arrays;
      call.index(op.indices[i]) = kind.view(array, {op.name, op.indices[i].name});
    }

    const py::handle options = item(request, 3);
    if (const py::handle decay = item(options, 0);
        op.takes_decay && (call.in.w || !decay.is_none())) {
      call.decay = decay_named(op.name, characters(py::str(decay)));
    }
    call.scale = item(options, 1).cast<double>();
    call.inplace = item(options, 2).cast<bool>();
    if (const py::handle out_dtype = item(options, 3); !out_dtype.is_none()) {
      call.out_dtype = dtype_named(characters(out_dtype), {op.name, "out_dtype"});
    }
    kernel = characters(item(options, 4));
    if (!op.settings.empty()) read_settings(item(options, 5));
  }

  /// The last input, which is the state if the op has one.
  py::handle pool() const { return item(inputs_, call.op->inputs.size() - 1); }

  /// Each array may be granted by itself, and all together still not fit once they are written.
  void require_room_for(const Plan& plan) const {
    if (call.device != kHost) return;
    auto bytes = static_cast<double>(plan.workspace_bytes) + static_cast<double>(plan.saved_bytes);
    const auto add = [&](const View& x) { bytes += x ? static_cast<double>(x.bytes()) : 0; };
    if (call.pass == Pass::backward) {
      for (const auto& field : call.op->inputs) add(expected_gradient(call, field));
    } else {
      for (const auto& field : call.op->outputs) {
        if (!call.inplace || field.role != Role::state) add(expected_output(call, field));
      }
    }
    require_room(call, "the results and the kernel's buffers", bytes);
  }

  /// Allocates the forward pass's results; an in-place state is the pool itself. `shapes` is None,
  /// or has for each result None or a shape in which to make it.
  py::tuple allocate_outputs(py::handle shapes = py::none()) {
    py::tuple outputs(call.op->outputs.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const auto& field = call.op->outputs[i];
      View& view = call.out[field];
      if (call.inplace && field.role == Role::state) {
        view = call.in.state;
        set_item(outputs, i, py::reinterpret_borrow<py::object>(pool()));
        continue;
      }
      view = expected_output(call, field);
      const py::handle shape = shapes.is_none() ? shapes : item(shapes, i);
      const Label label{call.op->name, field.name};
      set_item(outputs, i, view ? allocate_in_shape(arrays_, view, shape, label) : py::none());
    }
    return outputs;
  }

  py::tuple allocate_gradients() {
    py::tuple gradients(call.op->inputs.size());
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const auto& field = call.op->inputs[i];
      View& view = call.d_in[field];
      view = expected_gradient(call, field);
      const Label label{call.op->name, field.name};
      set_item(gradients, i,
               view ? allocate_gradient(arrays_, view, item(inputs_, i), label) : py::none());
    }
    return gradients;
  }

  py::object allocate_bytes(Index bytes, void*& data) const {
    if (bytes == 0) return py::none();
    View view = dense_view(nullptr, DType::uint8, {bytes}, call.device);
    py::object array = arrays_.allocate(view);
    data = view.data;
    return array;
  }

  /// The memory of a `saved` array that Python holds, or null for None.
  void* lent_bytes(py::handle saved, const Plan& plan) const {
    const View view = arrays_.view(saved, {call.op->name, "saved"});
    if (view &&
        (view.bytes() < plan.saved_bytes || view.device != call.device || !view.is_dense())) {
      throw ValueError(text(call.op->name, ": saved is not from this call's forward pass"));
    }
    return view.data;
  }

  void run(const Plan& plan, void* saved) {
    std::vector<py::object> uploaded;  // the stream keeps their memory until the kernel is done
    for (std::size_t i = 0; i < call.op->indices.size(); ++i) {
      View& view = call.index(call.op->indices[i]);
      if (!view || view.device == call.device) continue;
      uploaded.push_back(arrays_.upload(item(indices_, i), call.device));
      view = arrays_.view(uploaded.back(), {call.op->name, call.op->indices[i].name});
    }
    Buffers buffers{.saved = saved};
    const py::object workspace = allocate_bytes(plan.workspace_bytes, buffers.workspace);
    void* stream = arrays_.stream(call.device);
    const simd::BorrowedTeam team(arrays_.team());
    const WithoutGil release;
    wkvlab::run(call, plan, buffers, stream);
  }

  Call call;
  std::string_view kernel;

 private:
  void read_settings(py::handle values) {
    for (std::size_t i = 0; i < std::min(py::len(values), call.op->settings.size()); ++i) {
      const Setting& setting = call.op->settings[i];
      if (!setting.words.empty()) {
        set_word(call, setting, characters(item(values, i)));
      } else if (setting.is_real) {
        set_real(call, setting, item(values, i).cast<double>());
      } else {
        set_whole(call, setting, item(values, i).cast<Index>());
      }
    }
  }

  const Arrays& arrays_;
  py::handle inputs_, indices_;
};

/// A saving call keeps what the backward pass needs in `saved`, or for None in a new array.
py::tuple forward(const Arrays& arrays, const py::tuple& request, bool saving, py::object saved,
                  py::handle shapes) {
  BoundCall bound(arrays, request);
  bound.call.saving = saving;
  const Plan planned = plan(bound.call, bound.kernel);
  bound.require_room_for(planned);
  const py::tuple outputs = bound.allocate_outputs(shapes);
  void* saved_data = bound.lent_bytes(saved, planned);
  if (saved.is_none()) saved = bound.allocate_bytes(planned.saved_bytes, saved_data);
  bound.run(planned, saved_data);
  return py::make_tuple(outputs, saved, planned.kernel->name);
}

/// Forward calls on NumPy arrays, planned once and then run any number of times without Python.
class Recording {
 public:
  /// Returns the arrays that the call will write.
  py::tuple add(const py::tuple& request) {
    BoundCall bound(numpy_arrays(), request);
    const Plan planned = plan(bound.call, bound.kernel);
    py::tuple outputs = bound.allocate_outputs();
    void* workspace = nullptr;
    kept_.append(bound.allocate_bytes(planned.workspace_bytes, workspace));
    kept_.append(request[2]);
    for (const py::tuple& arrays : {py::tuple(request[1]), outputs}) {
      for (const py::handle array : arrays) {
        if (!bound.call.inplace || !array.is(bound.pool())) kept_.append(array);
      }
    }
    if (planned.kernel->backend->kind() != Backend::Kind::host) {
      throw ValueError(text(bound.call.op->name,
                            ": only a kernel on the cpu can be recorded, got '",
                            planned.kernel->name, "'"));
    }
    check_results(bound.call);
    steps_.push_back({bound.call, planned.kernel, workspace});
    return outputs;
  }

  void run() const {
    const WithoutGil release;
    for (const Step& step : steps_) {
      check_indices(step.call);  // their values may have changed, but no address or shape has
      Context context{Arena(step.workspace), Arena(), nullptr, false};
      step.kernel->backend->execute(*step.kernel, step.call, context);
    }
  }

 private:
  struct Step {
    Call call;
    const Kernel* kernel;
    void* workspace;
  };
  std::vector<Step> steps_;
  py::list kept_;
};

/// What `forward` would return, without running it: the outputs' descriptions, the size of `saved`,
/// the kernel's name and what it keeps at most.
py::tuple plan_forward(const py::tuple& request, bool saving) {
  BoundCall bound(described_arrays(), request);
  bound.call.saving = saving;
  const Plan planned = plan(bound.call, bound.kernel);
  const Kept kept = planned.kernel->keeps ? planned.kernel->keeps(bound.call) : Kept{};
  const Index fixed = planned.kernel->keeps ? kept.fixed + Kept::kGaps : 0;
  return py::make_tuple(bound.allocate_outputs(), planned.saved_bytes, planned.kernel->name,
                        py::make_tuple(kept.per_step, kept.per_sequence, fixed));
}

py::tuple backward(const Arrays& arrays, const py::tuple& request, const py::tuple& cotangents,
                   const py::object& saved) {
  BoundCall bound(arrays, request);
  Call& call = bound.call;
  const Op& op = *call.op;
  call.pass = Pass::backward;
  call.saving = !saved.is_none();
  for (std::size_t i = 0; i < op.outputs.size(); ++i) {
    const std::string name = std::string(1, 'd').append(op.outputs[i].name);
    call.d_out[op.outputs[i]] = view_of(arrays, item(cotangents, i), {op.name, name});
  }
  const Plan planned = plan(call, bound.kernel);
  bound.require_room_for(planned);
  void* saved_data = bound.lent_bytes(saved, planned);
  py::tuple gradients = bound.allocate_gradients();
  bound.run(planned, saved_data);
  return gradients;
}

py::tuple chunked_forward(const py::tuple& request, Index chunk_size) {
  BoundCall bound(numpy_arrays(), request);
  Call& call = bound.call;
  if (call.op->chunked_forward == nullptr)
    throw ValueError(text(call.op->name, ": has no chunked form"));
  if (chunk_size < 1) {
    throw ValueError(text(call.op->name, ": chunk_size must be at least 1, got ", chunk_size));
  }
  check_arguments(call);
  bound.require_room_for({});
  const auto steps = static_cast<double>(std::min(chunk_size, call.sizes.T));
  require_room(call, "the reference's own arrays",
               reference_bytes(call) + steps * steps * sizeof(double));
  py::tuple outputs = bound.allocate_outputs();
  {
    const WithoutGil release;
    call.op->chunked_forward(call, chunk_size);
  }
  return outputs;
}

}  // namespace

void bind_calls(py::module_& module) {
  module.def("forward", forward, py::arg("arrays"), py::arg("request"), py::arg("saving"),
             py::arg("saved") = py::none(), py::arg("shapes") = py::none());
  py::class_<Recording>(module, "Recording")
      .def(py::init())
      .def("add", &Recording::add)
      .def("run", &Recording::run);
  module.def("plan", plan_forward);
  module.def("backward", backward);
  module.def("chunked_forward", chunked_forward);
  module.def("memory_size", memory_size);
}

}  // namespace wkvlab::bindings
