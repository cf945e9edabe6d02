// The "cpu" kernels on several threads and from several callers. `make sanitize` runs this under
// ThreadSanitizer.

#include "optimized/simd/threads.hpp"

#include <algorithm>
#include <future>
#include <numeric>

#include "tests/cpp/each_kernel.hpp"

namespace wkvlab::tests {
namespace {

/// Enough work for each op to wake more than one thread.
const Setting kLarge = {.name = "",
                        .sizes = {.B = 2, .T = 70, .H = 4, .K = 64, .V = 64, .C = 4096, .S = 2}};

Results results_on_cpu(Call call) {
  Memory memory;
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    call.pass = pass;
    memory.allocate_results(call);
    run(call, "cpu");
  }
  return results_of(call);
}

TEST(Threads, GiveTheBitsOfOneThread) {
  for (const Op* op : all_ops()) {
    if (!op->is_sequence_op()) continue;
    const Problem problem(*op, kLarge, DType::float32);
    simd::set_num_threads(1);
    const Results alone = results_on_cpu(problem.call);
    simd::set_num_threads(4);
    auto other_caller = std::async(std::launch::async, results_on_cpu, problem.call);
    EXPECT_TRUE(results_on_cpu(problem.call) == alone) << op->name;
    EXPECT_TRUE(other_caller.get() == alone) << op->name;
  }
  simd::set_num_threads(std::nullopt);
}

TEST(Threads, TakeStepsInOrderHoweverManyJoinIn) {
  constexpr Index kSteps = 200;
  constexpr Index kCount = 7;
  // Each task reads all of the step before, through plain memory.
  const auto total = [](int threads) {
    std::vector<Index> values((kSteps + 1) * kCount);
    simd::parallel_steps(threads, kSteps, kCount, [&](Index step, Index i) {
      const Index* before = &values[step * kCount];
      values[(step + 1) * kCount + i] += 1 + *std::min_element(before, before + kCount);
    });
    return std::accumulate(values.begin(), values.end(), Index{0});
  };
  constexpr Index kExpected = kCount * kSteps * (kSteps + 1) / 2;
  for (const int threads : {1, 3, 12}) {
    auto other_caller = std::async(std::launch::async, total, threads);
    EXPECT_EQ(total(threads), kExpected) << threads;
    EXPECT_EQ(other_caller.get(), kExpected) << threads;
  }
}

}  // namespace
}  // namespace wkvlab::tests
