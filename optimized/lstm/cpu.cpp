#include "optimized/lstm/cpu.hpp"

#include "optimized/runtime/backend.hpp"

namespace wkvlab::simd {
namespace {

template <class T>
void run_in(const Call& call, Context& context) {
  (call.pass == Pass::forward ? lstm_forward<T> : lstm_backward<T>)(call, context);
}

void run(const Call& call, Context& context) {
  (call.dtype == DType::float64 ? run_in<double> : run_in<float>)(call, context);
}

const Registration registration(host_backend(), {.op = "lstm", .rung = Rung::cpu, .run = run});

}  // namespace
}  // namespace wkvlab::simd
