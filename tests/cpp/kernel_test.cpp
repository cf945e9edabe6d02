// Each kernel against the reference. Results, workspaces and saved buffers start out as NaN and lie
// between guard bytes, so this also catches a number that is left unwritten, read before it is
// written, or written outside its array.

#include "tests/cpp/each_kernel.hpp"

namespace wkvlab::tests {
namespace {

const Setting kPacked = {.name = "packed, mapped and masked",
                         .sizes = {.B = 1, .T = 90, .H = 1, .K = 20, .V = 12, .C = 20, .S = 3},
                         .decay = Decay::raw,
                         .cu_seqlens = {0, 3, 3, 73, 90},
                         .state_map = {2, 0, 2, 0},
                         .masked = true};

const std::vector<Setting> kSettings = {
    kPacked,
    {.name = "a model's head",
     .sizes = {.B = 1, .T = 33, .H = 1, .K = 64, .V = 64, .C = 128, .S = 1},
     .decay = Decay::sigmoid},
    {.name = "many heads",
     .sizes = {.B = 1, .T = 4, .H = 16, .K = 32, .V = 32, .C = 32, .S = 1},
     .decay = Decay::sigmoid},
    {.name = "odd sizes, nothing optional",
     .sizes = {.B = 2, .T = 5, .H = 3, .K = 7, .V = 5, .C = 7, .S = 2},
     .decay = Decay::factor,
     .optional_inputs = false},
    {.name = "large heads", .sizes = {.B = 1, .T = 3, .H = 1, .K = 131, .V = 70, .C = 300, .S = 1}},
    {.name = "no steps", .sizes = {.B = 2, .T = 0, .H = 1, .K = 4, .V = 4, .C = 4, .S = 2}}};

class Accuracy : public EachKernel {
 protected:
  /// Returns whether the kernel took the call.
  bool check(Setting setting, DType dtype, bool saving) {
    // Some rungs take no narrow heads, and must still meet packing and masks.
    if (setting.masked && !accepts(Problem(op, setting, dtype).call))
      setting.sizes.K = setting.sizes.V = 32;
    Problem problem(op, setting, dtype);
    if (!accepts(problem.call)) return false;
    const Results got =
        both_passes(problem.call, saving, [&](const Call& call, const Plan& plan, void* saved) {
          run(call, plan, {memory.allocate(plan.workspace_bytes), saved});
        });
    EXPECT_EQ(errors_over(limits_of(dtype), got, reference_results(problem.widened())), Errors{})
        << setting.name << ", " << name_of(dtype);
    return true;
  }
};

TEST_P(Accuracy, MeetsTheTable) {
  int taken = 0;
  for (const Setting& setting : kSettings) {
    for (const DType dtype : {DType::float64, DType::float32, DType::float16, DType::bfloat16}) {
      taken += check(setting, dtype, true) ? 1 : 0;
    }
  }
  EXPECT_GE(taken, std::ssize(kSettings));
}

TEST_P(Accuracy, MeetsItWhenNothingWasSaved) {
  EXPECT_TRUE(check(kPacked, DType::bfloat16, false));
}

TEST_P(Accuracy, MeetsItInResultsThatAreNotAligned) {
  memory.shifts_results = true;
  EXPECT_TRUE(check(kSettings[1], DType::bfloat16, true));
  check(kSettings[1], DType::float32, true);
}

TEST_P(Accuracy, SavesNothingUnasked) {
  Problem problem(op, kSettings[1], DType::bfloat16);
  EXPECT_EQ(plan(problem.call, kernel.name).saved_bytes, 0);
}

class Narrow : public Accuracy {};

TEST_P(Narrow, MeetsTheTableOnTheCallsThatItTakes) {
  int taken = 0;
  for (const Index T : {1, 33}) {
    const Setting setting = {.name = text(T, " steps"),
                             .sizes = {.B = 2, .T = T, .H = 2, .K = 64, .V = 64, .S = 2}};
    for (const DType dtype : {DType::float16, DType::bfloat16})
      taken += check(setting, dtype, true) ? 1 : 0;
  }
  EXPECT_GE(taken, 2);
}

INSTANTIATE_TEST_SUITE_P(EachKernel, Narrow, testing::ValuesIn(all_kernels(true)), kernel_label);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Narrow);  // a build may leave the emulator out
INSTANTIATE_TEST_SUITE_P(EachKernel, Accuracy, testing::ValuesIn(all_kernels()), kernel_label);

}  // namespace
}  // namespace wkvlab::tests
