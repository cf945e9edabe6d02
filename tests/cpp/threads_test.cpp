// Every op's "cpu" kernel on several threads and from several callers. `make sanitize` runs this
// under ThreadSanitizer.

#include "optimized/simd/threads.hpp"

#include <algorithm>
#include <future>
#include <numeric>

#include "reference/core/check.hpp"
#include "tests/cpp/each_kernel.hpp"

namespace wkvlab::tests {
namespace {

Setting lstm(const char* name, Index T, Index H, Index directions, std::vector<Index> lengths) {
  const Index weights = 4 * H * directions * (H + 3);
  return {
      .name = name,
      .sizes = {.B = std::ssize(lengths), .T = T, .H = H, .I = 1, .N = directions, .W = weights},
      .per_row = std::move(lengths),
      .options = {.hidden = H, .bidirectional = directions - 1}};
}

/// Enough work to wake more than one thread, in each way that the op has of sharing it out.
std::vector<Setting> large_settings(const Op& op) {
  if (op.name == "lstm") {
    std::vector<Index> ragged(20, 12);
    ragged[3] = 0;
    ragged[7] = 5;
    return {lstm("by rows", 12, 70, 2, ragged),
            lstm("by units, in step", 3, 260, 1, {3, 3, 3, 3, 3, 2})};
  }
  if (op.name == "rope") {
    return {{.name = "by rows and steps",
             .sizes = {.B = 2, .T = 130, .H = 7, .D = 130, .G = 1, .N = 61, .P = 140},
             .per_row = {9, 0},
             .options = {.style = 0}}};
  }
  if (op.name == "cross_entropy") {
    return {
        {.name = "by rows", .sizes = {.B = 40, .C = 9000}, .per_row = std::vector<Index>(40, 7)}};
  }
  if (op.name == "segment_sum") {
    Call call{.op = &op};
    set_whole(call, op.settings.front(), 9);
    return {{.name = "by rows",
             .sizes = {.C = 70000, .L = 6, .N = 9},
             .per_row = {3, 0, 3, 8, 3, 0},
             .options = call.settings}};
  }
  if (op.name == "squared_relu")
    return {{.name = "by rows", .sizes = {.B = 2, .T = 300, .C = 2000}}};
  if (op.backward == nullptr) {
    const Index wide = op.name == "sample" ? 30000 : 1500;
    return {{.name = "a few rows",
             .sizes = {.B = 4,
                       .T = 1,
                       .K = 500,
                       .V = 500,
                       .C = 700,
                       .D = 32,
                       .G = 64,
                       .I = 32,
                       .L = 16,
                       .N = wide}}};
  }
  if (!op.is_sequence_op()) {
    return {{.name = "long",
             .sizes = {.B = 2, .T = 2100, .C = 41, .O = 19, .W = 3},
             .options = {.kernel_size = 3, .stride = 2, .padding = 1}},
            {.name = "wide",
             .sizes = {.B = 1, .T = 18, .C = 290, .O = 290, .W = 3},
             .options = {.kernel_size = 3}}};
  }
  return {{.name = "by sequences and heads",
           .sizes = {.B = 1, .T = 110, .H = 3, .K = 64, .V = 64, .C = 3700, .S = 2},
           .cu_seqlens = {0, 70, 70, 110},
           .state_map = {1, 0, 1},
           .masked = true},
          {.name = "one head, by values and by time",
           .sizes = {.B = 1, .T = 330, .H = 1, .K = 64, .V = 70, .C = 1220, .S = 1}}};
}

Results results_on_cpu(Call call) {
  Memory memory;
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    if (pass == Pass::backward && call.op->backward == nullptr) break;
    call.pass = pass;
    memory.allocate_results(call);
    run(call, "cpu");
  }
  return results_of(call);
}

class Threads : public EachKernel {
  void TearDown() override { simd::set_num_threads(std::nullopt); }
};

TEST_P(Threads, GiveTheBitsOfOneThread) {
  for (const Setting& setting : large_settings(op)) {
    const Problem problem(op, setting, op.name == "lstm" ? DType::float64 : DType::float32);
    simd::set_num_threads(1);
    const Results alone = results_on_cpu(problem.call);
    simd::set_num_threads(4);
    auto other_caller = std::async(std::launch::async, results_on_cpu, problem.call);
    EXPECT_TRUE(results_on_cpu(problem.call) == alone) << setting.name;
    EXPECT_TRUE(other_caller.get() == alone) << setting.name;
  }
}

TEST(ThreadsInStep, TakeStepsInOrderHoweverManyJoinIn) {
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

std::vector<const Kernel*> cpu_kernels() {
  std::vector<const Kernel*> found = kernels_of([](const Op&) { return true; });
  std::erase_if(found, [](const Kernel* kernel) { return kernel->name != "cpu"; });
  return found;
}

INSTANTIATE_TEST_SUITE_P(EachKernel, Threads, testing::ValuesIn(cpu_kernels()), kernel_label);

}  // namespace
}  // namespace wkvlab::tests
