#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "optimized/api/wkvlab.h"
#include "optimized/runtime/backend.hpp"
#include "optimized/runtime/run.hpp"
#include "reference/core/check.hpp"

namespace wkvlab {
namespace {

using Handle = std::unique_ptr<wkvlab_call, decltype(&wkvlab_destroy)>;
constexpr double kUnwritten = 77;

void ok(wkvlab_status status) { ASSERT_EQ(status, WKVLAB_OK) << wkvlab_last_error(); }

void refused(wkvlab_status status, wkvlab_status expected, const std::string& reason) {
  EXPECT_EQ(status, expected) << reason;
  EXPECT_NE(std::string(wkvlab_last_error()).find(reason), std::string::npos)
      << wkvlab_last_error();
}

/// One call with every input given, made through both interfaces.
class Twins {
 public:
  Twins(const Op& op, Pass pass) : cpp{.op = &op, .pass = pass, .decay = Decay::sigmoid} {
    wkvlab_call* made = nullptr;
    ok(wkvlab_create(std::string(op.name).c_str(),
                     pass == Pass::forward ? WKVLAB_FORWARD : WKVLAB_BACKWARD, &made));
    handle_.reset(made);
    if (op.takes_decay) ok(wkvlab_set_text(c(), "decay", "sigmoid"));
    cpp.scale = op.takes_scale ? 0.5 : 1;
    if (op.takes_scale) ok(wkvlab_set_number(c(), "scale", cpp.scale));
    add_inputs("", op.inputs, cpp.in);
    if (pass == Pass::backward) add_inputs("d", op.outputs, cpp.d_out);
    if (pass == Pass::forward) add_results("", op.outputs, cpp.out);
    if (pass == Pass::backward) add_results("d", op.inputs, cpp.d_in);
  }

  wkvlab_call* c() const { return handle_.get(); }

  wkvlab_status run_c(wkvlab_buffer saved = {}) const {
    wkvlab_needs needs{};
    if (const wkvlab_status status = wkvlab_plan(c(), &needs); status != WKVLAB_OK) return status;
    std::vector<char> workspace(needs.workspace_bytes);
    return wkvlab_run(c(), {workspace.data(), needs.workspace_bytes}, saved, nullptr);
  }

  bool wrote_nothing() const {
    return std::ranges::all_of(c_results, [](const auto& result) {
      return std::ranges::count(result, kUnwritten) == std::ssize(result);
    });
  }

  Call cpp;
  std::deque<std::vector<double>> inputs, c_results, cpp_results;

 private:
  template <class Group>
  void add_inputs(const std::string& prefix, const std::vector<Field<Group>>& fields, Group& to) {
    for (const auto& field : fields) {
      std::vector<Index> shape;
      for (const char axis : field.axes) {
        shape.push_back(axis == 'T' ? 5 : axis == 'V' || axis == '3' ? 3 : 2);
      }
      View& view = to[field] = dense_view(nullptr, DType::float64, shape);
      auto& numbers = inputs.emplace_back(view.size());
      for (double& number : numbers) number = 0.5 + 0.4 * std::sin(++drawn_);
      view.data = numbers.data();
      wkvlab_view described;
      ok(wkvlab_dense_view(view.data, WKVLAB_FLOAT64, WKVLAB_HOST, view.rank, shape.data(),
                           &described));
      ok(wkvlab_set_input(c(), (prefix + std::string(field.name)).c_str(), &described));
    }
  }

  template <class Group>
  void add_results(const std::string& prefix, const std::vector<Field<Group>>& fields, Group& to) {
    for (const auto& field : fields) {
      const std::string name = prefix + std::string(field.name);
      wkvlab_view described{};
      ok(wkvlab_describe_result(c(), name.c_str(), &described));
      View& view = to[field] =
          dense_view(nullptr, DType::float64, std::span(described.shape, described.rank));
      view.data = cpp_results.emplace_back(view.size()).data();
      described.data = c_results.emplace_back(view.size(), kUnwritten).data();
      ok(wkvlab_set_result(c(), name.c_str(), &described));
    }
  }

  Handle handle_{nullptr, wkvlab_destroy};
  int drawn_ = 0;
};

TEST(CInterface, EveryOpGivesWhatCppGives) {
  for (const Op* op : all_ops()) {
    if (!op->is_sequence_op()) continue;
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      Twins twins(*op, pass);
      ok(twins.run_c());
      run(twins.cpp);
      EXPECT_EQ(twins.c_results, twins.cpp_results) << op->name;
    }
  }
}

TEST(CInterface, AnOpsOwnNumbersReachIt) {
  wkvlab_call* call = nullptr;
  ok(wkvlab_create("conv1d", WKVLAB_FORWARD, &call));
  const Handle owner(call, wkvlab_destroy);
  const int64_t x_shape[] = {1, 2, 9};
  const int64_t weight_shape[] = {4, 2, 3};
  wkvlab_view view;
  ok(wkvlab_dense_view(nullptr, WKVLAB_FLOAT32, WKVLAB_HOST, 3, x_shape, &view));
  ok(wkvlab_set_input(call, "x", &view));
  ok(wkvlab_dense_view(nullptr, WKVLAB_FLOAT32, WKVLAB_HOST, 3, weight_shape, &view));
  ok(wkvlab_set_input(call, "weight", &view));
  refused(wkvlab_set_number(call, "stride", 1.5), WKVLAB_VALUE_ERROR, "must be a whole number");
  ok(wkvlab_set_number(call, "stride", 2));
  ok(wkvlab_describe_result(call, "y", &view));
  EXPECT_EQ(shape_text(std::span(view.shape, view.rank)), "[1, 4, 4]");
}

TEST(CInterface, SavedGoesFromForwardToBackward) {
  if (emulated_families().empty()) GTEST_SKIP() << "this build has no emulator";
  Twins forward(find_op("wkv7"), Pass::forward);
  Twins backward(find_op("wkv7"), Pass::backward);
  ok(wkvlab_set_number(backward.c(), "saving", 1));
  refused(backward.run_c(), WKVLAB_VALUE_ERROR, "kernel must name the one that saved");
  for (const Twins* twins : {&forward, &backward}) {
    ok(wkvlab_set_number(twins->c(), "saving", 1));
    ok(wkvlab_set_text(twins->c(), "kernel", "emulated.naive"));
  }
  wkvlab_needs needs{};
  ok(wkvlab_plan(forward.c(), &needs));
  EXPECT_STREQ(needs.kernel, "emulated.naive");
  std::vector<char> saved(needs.saved_bytes);
  ok(forward.run_c({saved.data(), needs.saved_bytes}));
  ok(backward.run_c({saved.data(), needs.saved_bytes}));
  run(backward.cpp, "emulated.naive");
  EXPECT_EQ(backward.c_results, backward.cpp_results);
}

TEST(CInterface, InplaceWritesThePool) {
  Twins twins(find_op("wkv6"), Pass::forward);
  run(twins.cpp);
  ok(wkvlab_set_number(twins.c(), "inplace", 1));
  ok(wkvlab_set_result(twins.c(), "state", nullptr));
  ok(twins.run_c());
  EXPECT_EQ(twins.inputs.back(), twins.cpp_results.back());
}

TEST(CInterface, ARefusedRunWritesNothing) {
  if (emulated_families().empty()) GTEST_SKIP() << "this build has no emulator";
  Twins twins(find_op("wkv7"), Pass::backward);
  ok(wkvlab_set_text(twins.c(), "kernel", "emulated.naive"));
  refused(wkvlab_run(twins.c(), {}, {}, nullptr), WKVLAB_VALUE_ERROR, "wkv7: workspace must hold");

  const int64_t shape[] = {2, 5, 2, 2};
  wkvlab_view k;
  ok(wkvlab_dense_view(nullptr, WKVLAB_FLOAT64, WKVLAB_HOST, 4, shape, &k));
  const auto run_with_k = [&] {
    ok(wkvlab_set_input(twins.c(), "k", &k));
    return twins.run_c();
  };
  refused(run_with_k(), WKVLAB_VALUE_ERROR, "wkv7: k has no data");
  k.data = twins.cpp.in.k.data;
  k.dtype = WKVLAB_INT32;
  refused(run_with_k(), WKVLAB_TYPE_ERROR, "int32");
  k.dtype = WKVLAB_FLOAT64;
  k.shape[1] = 4;
  refused(run_with_k(), WKVLAB_VALUE_ERROR, "[2, 4, 2, 2]");
  k.shape[1] = 5;
  ok(wkvlab_set_text(twins.c(), "kernel", "emulated.chunked"));
  refused(run_with_k(), WKVLAB_RUNTIME_ERROR, "cannot run");
  EXPECT_TRUE(twins.wrote_nothing());
}

TEST(CInterface, RefusesBadNamesAndOptions) {
  wkvlab_call* call = nullptr;
  refused(wkvlab_create("wkv9", WKVLAB_FORWARD, &call), WKVLAB_VALUE_ERROR, "unknown op 'wkv9'");
  refused(wkvlab_create("wkv7", 2, &call), WKVLAB_VALUE_ERROR, "pass must be");
  refused(wkvlab_create(nullptr, WKVLAB_FORWARD, &call), WKVLAB_VALUE_ERROR, "op must not be NULL");
  wkvlab_needs needs{};
  refused(wkvlab_plan(call, &needs), WKVLAB_VALUE_ERROR, "call must not be NULL");

  ok(wkvlab_create("wkv7", WKVLAB_FORWARD, &call));
  const Handle owner(call, wkvlab_destroy);
  refused(wkvlab_plan(call, &needs), WKVLAB_VALUE_ERROR, "decay must be set");
  refused(wkvlab_set_text(call, "decay", "exp"), WKVLAB_VALUE_ERROR, "raw, log, factor, sigmoid");
  refused(wkvlab_set_text(call, "colour", "red"), WKVLAB_VALUE_ERROR, "no text option 'colour'");
  refused(wkvlab_set_number(call, "inplace", 2), WKVLAB_VALUE_ERROR, "must be 0 or 1");
  refused(wkvlab_set_input(call, "dy", nullptr), WKVLAB_VALUE_ERROR, "got 'dy'");
}

TEST(CInterface, RefusesBadViews) {
  double number = 0;
  wkvlab_view view;
  const auto describe = [&](void* data, int dtype, int device, int rank, int64_t size) {
    const int64_t shape[] = {size, size};
    return wkvlab_dense_view(data, dtype, device, rank, shape, &view);
  };
  refused(describe(&number, 13, WKVLAB_HOST, 1, 1), WKVLAB_TYPE_ERROR, "unknown dtype 13");
  refused(describe(&number, WKVLAB_FLOAT64, -2, 1, 1), WKVLAB_VALUE_ERROR, "got device -2");
  refused(describe(&number, WKVLAB_FLOAT64, 0, 5, 1), WKVLAB_VALUE_ERROR, "0 to 4 axes, got 5");
  refused(describe(&number, WKVLAB_FLOAT64, 0, 2, -1), WKVLAB_VALUE_ERROR, "negative size");
  refused(describe(&number, WKVLAB_FLOAT64, 0, 2, int64_t{1} << 40), WKVLAB_VALUE_ERROR,
          "overflows");
  refused(describe(reinterpret_cast<char*>(&number) + 2, WKVLAB_FLOAT32, 0, 1, 1),
          WKVLAB_VALUE_ERROR, "aligned to 4 bytes");
}

TEST(CInterface, EachThreadHasItsOwnMessage) {
  refused(wkvlab_create("wkv7", WKVLAB_FORWARD, nullptr), WKVLAB_VALUE_ERROR, "NULL");
  std::thread([] { EXPECT_STREQ(wkvlab_last_error(), ""); }).join();
}

}  // namespace
}  // namespace wkvlab
