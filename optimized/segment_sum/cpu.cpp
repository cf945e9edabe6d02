// segment_sum on the CPU: a task for each row of the result.

#include <algorithm>
#include <numeric>
#include <span>

#include "optimized/runtime/backend.hpp"
#include "optimized/simd/dispatch.hpp"
#include "optimized/simd/row_loops.hpp"
#include "optimized/simd/threads.hpp"

namespace wkvlab::simd {
namespace {

template <class T>
void run_as(const Call& call, Context& context) {
  const Sizes& n = call.sizes;
  const bool is_forward = call.pass == Pass::forward;
  Index* sorted = context.workspace.take<Index>(is_forward ? n.L : 0);
  if (context.dry_run) return;

  const View& ids = call.index("ids");
  const auto id_of = [&](Index l) { return read_index(ids, ids.offset(l)); };
  const auto at = [&](const View& view, Index row) {
    return state_block(view, row, 0, 1, {0, n.C});
  };
  const int threads = threads_for(10.0 * static_cast<double>((n.L + n.N) * n.C));
  if (!is_forward) {
    return parallel_for(threads, n.L, n.C * sizeof(T), [&](Index l, Arena scratch) {
      T* row = scratch.take<T>(n.C);
      load<T>(at(call.d_out.y, id_of(l)), {row, n.C});
      store<T>({row, n.C}, at(call.d_in.x, l));
    });
  }

  const std::span rows(sorted, n.L);
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, {}, id_of);
  parallel_for(threads, n.N, 2 * n.C * sizeof(T), [&](Index id, Arena scratch) {
    T* sum = scratch.take<T>(2 * n.C);
    T* row = sum + n.C;
    std::fill_n(sum, n.C, T{0});
    for (const Index l : std::ranges::equal_range(rows, id, {}, id_of)) {
      load<T>(at(call.in.x, l), {row, n.C});
      add_to_row(sum, n.C, [&](Index c) { return row[c]; });
    }
    store<T>({sum, n.C}, at(call.out.y, id));
  });
}

void run(const Call& call, Context& context) {
  (call.dtype == DType::float64 ? run_as<double> : run_as<float>)(call, context);
}

const Registration registration(host_backend(),
                                {.op = "segment_sum", .run = run, .name = "cpu", .rank = 10});

}  // namespace
}  // namespace wkvlab::simd
