// Kernels with planted faults, each of which the emulator must bring to light.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <set>
#include <thread>
#include <vector>

#include "optimized/gpu/emulator/card.hpp"
#include "optimized/gpu/emulator/include/hip/hip_runtime.h"
#include "optimized/gpu/emulator/matrix.hpp"
#include "optimized/gpu/emulator/waiting.hpp"
#include "reference/core/error.hpp"
#include "tests/cpp/seed_scope.hpp"

namespace wkvlab::tests {
namespace {

using Values = std::vector<float>;
using Body = void (*)(float* out);

constexpr int kThreads = 128;
constexpr int kLanes[] = {32, 64};

/// Each thread has one number to write.
Values run(Body kernel, int lanes = 32, unsigned blocks = 1) {
  Values out(std::size_t{blocks} * kThreads);
  emulator::launch({blocks, kThreads, lanes, sizeof(float[kThreads])},
                   [&] { kernel(&out[std::size_t{blockIdx.x} * kThreads]); });
  return out;
}

std::set<Values> outcomes_of_eight_seeds(Body kernel, int lanes, unsigned blocks = 1) {
  std::set<Values> outcomes;
  for (int seed = 1; seed <= 8; ++seed) {
    const SeedScope scope(seed);
    Values out = run(kernel, lanes, blocks);
    std::ranges::replace_if(out, [](float x) { return std::isnan(x); }, -1.0F);
    outcomes.insert(out);
  }
  return outcomes;
}

void expect_report(Body kernel, int lanes, std::initializer_list<std::string> parts) {
  try {
    run(kernel, lanes);
    ADD_FAILURE() << "nothing was reported";
  } catch (const RuntimeError& error) {
    for (const std::string& part : parts)
      EXPECT_PRED_FORMAT2(testing::IsSubstring, part, error.what());
  }
}

float* launch_shared() { return static_cast<float*>(emulator::shared_memory(sizeof(float))); }

void read_before_writing(float* shared, float* out) {
  out[threadIdx.x] = shared[threadIdx.x];
  shared[threadIdx.x] = 1;  // which the next block must not find
}

TEST(Emulator, PoisonsSharedMemoryForEachBlock) {
  const Body kernels[] = {[](float* out) { read_before_writing(launch_shared(), out); },
                          [](float* out) {
                            __shared__ float declared[kThreads];
                            read_before_writing(declared, out);
                          }};
  for (const Body kernel : kernels) {
    EXPECT_TRUE(std::ranges::all_of(run(kernel, 32, 3), [](float x) { return std::isnan(x); }));
  }
}

TEST(Emulator, PoisonsFreshDeviceMemory) {
  float* memory = nullptr;
  ASSERT_EQ(hipMalloc(&memory, sizeof(float)), hipSuccess);
  EXPECT_TRUE(std::isnan(*memory));
  hipFree(memory);
}

TEST(Emulator, PoisonsACopyUntilItIsAwaited) {
  const Values out = run([](float* out) {
    alignas(16) static const float from[4] = {1, 2, 3, 4};
    if (threadIdx.x != 0) return;
    launch_shared()[0] = 0;
    emulator::start_copy(launch_shared(), from);
    out[0] = launch_shared()[0];
    emulator::finish_copies();
    out[1] = launch_shared()[0];
  });
  EXPECT_TRUE(std::isnan(out[0]));
  EXPECT_EQ(out[1], 1);
}

TEST(Emulator, ReportsABarrierThatSomeThreadsSkip) {
  for (const int lanes : kLanes) {
    expect_report(
        [](float*) {
          if (threadIdx.x >= 100) return;
          __syncthreads();
        },
        lanes, {"only 100 of the 128 threads", "emulator_test.cpp:", "thread 100 has returned"});
    expect_report(
        [](float*) {
          for (unsigned i = 0; i <= threadIdx.x / 64; ++i) __syncthreads();
        },
        lanes, {"only 64 of the 128 threads", "thread 0 has returned", "thread 64 waits at"});
  }
}

TEST(Emulator, ReportsThreadsAtDifferentBarriers) {
  const int line = __LINE__;
  const Body kernel = [](float*) {
    if (threadIdx.x < 64) {
      __syncthreads();
    } else {
      __syncthreads();
    }
  };
  for (const int lanes : kLanes) {
    expect_report(kernel, lanes, {text(".cpp:", line + 3, ", but thread 64"), text(":", line + 5)});
  }
}

TEST(Emulator, ReportsAShuffleThatSomeLanesSkip) {
  const Body kernel = [](float* out) {
    if (threadIdx.x < 32) out[threadIdx.x] = emulator::shuffle(1.0F, 1);
  };
  EXPECT_EQ(run(kernel, 32)[0], 1);
  expect_report(kernel, 64, {"lanes 0 and 32 of wave 0", "the same wave instruction"});
}

TEST(Emulator, RunsAgainAfterAFault) {
  expect_report([](float*) { emulator::shared_memory(513); }, 32, {"513 bytes", "asked for 512"});
  EXPECT_EQ(run([](float* out) { out[threadIdx.x] = 1; }), Values(kThreads, 1));
}

TEST(Emulator, RefusesABlockThatNoCardTakes) {
  for (const dim3 threads : {dim3(0), dim3(1025), dim3(32, 33)}) {
    EXPECT_THROW(emulator::launch({1, threads}, [] {}), RuntimeError);
  }
}

/// Each thread reads what the thread kDistance before it wrote: in rising order, that hides a race.
template <int kDistance, bool kWaits>
void read_from_below(float* out) {
  float* shared = launch_shared();
  shared[threadIdx.x] = static_cast<float>(threadIdx.x);
  if (kWaits) __syncthreads();
  out[threadIdx.x] = shared[threadIdx.x & ~kDistance];
}

TEST(Emulator, ShufflesLanesAndWavesSoThatAMissingBarrierShows) {
  const std::pair<Body, Body> cases[] = {{read_from_below<1, true>, read_from_below<1, false>},
                                         {read_from_below<64, true>, read_from_below<64, false>}};
  for (const auto& [right, faulty] : cases) {
    for (const int lanes : kLanes) {
      EXPECT_EQ(outcomes_of_eight_seeds(right, lanes), std::set{run(right, lanes)});
      EXPECT_GT(outcomes_of_eight_seeds(faulty, lanes).size(), 1);
      const SeedScope scope(emulator::kInOrder);
      EXPECT_EQ(run(faulty, lanes), run(right, lanes));
    }
  }
}

/// The first wave hands a number to the second, and signals by the last thread's output.
template <bool kSignalsTooSoon>
void hand_over(float* out) {
  if (threadIdx.x < 32) {
    if (!kSignalsTooSoon) *launch_shared() = 7;
    out[kThreads - 1] = 1;
    emulator::give_way(true);
    if (kSignalsTooSoon) *launch_shared() = 7;
  } else if (threadIdx.x < 64) {
    while (out[kThreads - 1] == 0) emulator::give_way(false);
    out[0] = *launch_shared();
  }
}

TEST(Emulator, LetsOneWaveWaitForAnother) {
  Values expected(kThreads);
  expected.front() = 7;
  expected.back() = 1;
  EXPECT_EQ(outcomes_of_eight_seeds(hand_over<false>, 32), std::set{expected});
  EXPECT_GT(outcomes_of_eight_seeds(hand_over<true>, 32).size(), 1);
}

TEST(Emulator, ReportsAWaveThatWaitsForEver) {
  const Body kernel = [](float*) {
    while (threadIdx.x >= 96) emulator::give_way(false);
  };
  expect_report(kernel, 32, {"wave 3 in block 0 waits for ever"});
}

TEST(Emulator, ShufflesBlocks) {
  const Body reads_the_first_block = [](float* out) {
    out[threadIdx.x] = blockIdx.x == 0 ? 1 : (out - kThreads)[threadIdx.x];
  };
  EXPECT_GT(outcomes_of_eight_seeds(reads_the_first_block, 32, 2).size(), 1);
}

TEST(Emulator, GivesEachThreadOneTurnInAnOrderThatTheSeedRepeats) {
  const auto turns = [](int seed) {
    const SeedScope scope(seed);
    std::vector<unsigned> order;
    emulator::launch({{3, 2}, {7, 5, 2}}, [&] {
      order.push_back((blockIdx.y * 3 + blockIdx.x) * 70 + (threadIdx.z * 5 + threadIdx.y) * 7 +
                      threadIdx.x);
    });
    return order;
  };
  std::vector<unsigned> rising(420);
  std::iota(rising.begin(), rising.end(), 0);
  EXPECT_EQ(turns(emulator::kInOrder), rising);
  EXPECT_TRUE(std::ranges::is_permutation(turns(5), rising));
  EXPECT_NE(turns(5), turns(6));
  EXPECT_EQ(turns(5), turns(5));
}

/// All operands are 1, but for one element of lane 21 if kSpoiled names A or B.
template <char kSpoiled>
void multiply_ones(float* out) {
  std::uint32_t a[8], b[8];
  for (int i = 0; i < 8; ++i) a[i] = b[i] = 0x3f803f80;
  if (threadIdx.x == 21 && kSpoiled != ' ') (kSpoiled == 'A' ? a : b)[7] = 0x3f80;
  float c[8] = {};
  emulator::multiply_add(emulator::kWmmaRdna3, DType::bfloat16, a, b, c);
  out[threadIdx.x] = c[7];
}

TEST(Emulator, ReportsRdna3OperandsThatDifferBetweenHalves) {
  EXPECT_EQ(run(multiply_ones<' '>), Values(kThreads, 16));
  for (const Body kernel : {multiply_ones<'A'>, multiply_ones<'B'>}) {
    expect_report(kernel, 32, {"both halves", "lanes 5 and 21"});
  }
  expect_report(multiply_ones<' '>, 64, {"needs 32 lanes, got 64"});
}

TEST(Emulator, ReportsAMatrixInstructionOnACardWithoutAny) {
  emulator::set_card({.has_matrix_cores = false});
  expect_report(multiply_ones<' '>, 32, {"uses the matrix cores", "card has none"});
  emulator::set_card({});
}

__global__ void use_hips_names(int* out) {
  HIP_DYNAMIC_SHARED(int, shared)
  const int lane = static_cast<int>(threadIdx.x);
  shared[lane] = __shfl_down(lane, 3);
  __syncwarp();
  out[lane] = 100 * shared[lane] + __shfl_up(lane, 2);
  atomicAdd(&out[warpSize], lane);
}

TEST(Emulator, HasHipsOwnNames) {
  std::vector<int> out(warpSize + 1);
  hipLaunchKernelGGL(use_hips_names, 1, warpSize, sizeof(int[warpSize]), nullptr, out.data());
  for (int i = 0; i < warpSize; ++i)
    EXPECT_EQ(out[i], 100 * (i + 3 < warpSize ? i + 3 : i) + (i < 2 ? i : i - 2));
  EXPECT_EQ(out[warpSize], warpSize * (warpSize - 1) / 2);
}

TEST(Emulator, ServesOtherThreadsAndForkedChildren) {
  const Body kernel = read_from_below<64, true>;
  const Values expected = run(kernel);
  std::atomic<bool> is_inside = false;
  std::jthread other([&] {
    emulator::launch({1, 1}, [&] {
      is_inside = true;
      usleep(50'000);  // so that the fork comes during a launch
    });
    for (int i = 0; i < 100; ++i) EXPECT_EQ(run(kernel), expected);
  });
  while (!is_inside) std::this_thread::yield();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(run(kernel) == expected ? 0 : 1);
  }
  for (int i = 0; i < 100; ++i) EXPECT_EQ(run(kernel), expected);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace wkvlab::tests
