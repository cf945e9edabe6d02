// Starting a kernel, and the shared memory that comes with it.
#pragma once

#include <string>
#include <type_traits>

#include "optimized/gpu/wave.hpp"
#include "optimized/runtime/context.hpp"

namespace wkvlab::WKVLAB_TARGET {

inline void check(hipError_t error, const char* action) {
  if (error == hipSuccess) return;
  static_cast<void>(hipGetLastError());  // so that the next launch is not blamed for it
  throw RuntimeError(text("the GPU failed to ", action, ": ", hipGetErrorString(error)));
}

WKVLAB_HOST_DEVICE constexpr Index ceil_div(Index x, Index y) { return (x + y - 1) / y; }

/// The block's shared memory, as the type that was named at its launch. It starts out as garbage.
template <class Shared>
WKVLAB_DEVICE Shared& block_shared() {
#if defined(WKVLAB_EMULATED)
  return *static_cast<Shared*>(emulator::shared_memory(sizeof(Shared)));
#elif defined(__HIP__)
  // Static, because its size may depend on the wave's, which only the device pass knows.
  __shared__ Shared shared;
  return shared;
#else
  // Dynamic, because CUDA allows no more than 48 KiB otherwise.
  extern __shared__ __align__(128) char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
#endif
}

struct NoSharedMemory {};

/// Queues `blocks` blocks of `threads` threads on the caller's stream, and checks that it could.
/// A dry run or an empty grid queues nothing. A caller that has asked the card how much shared
/// memory it gives a block may raise `kCardGives`.
template <class Shared = NoSharedMemory, int kCardGives = 99 * 1024, class... Parameters>
void launch(const Context& context, void (*kernel)(Parameters...), Index blocks, int threads,
            const std::type_identity_t<Parameters>&... arguments) {
#if defined(__HIP__)
  const Index most_blocks = Index{0xffffffff} / threads;  // AMD counts the grid in threads
#else
  const Index most_blocks = 0x7fffffff;
#endif
  if (blocks > most_blocks) {
    throw RuntimeError(text("the call needs ", blocks, " blocks, and a GPU takes ", most_blocks));
  }
  if (context.dry_run || blocks == 0) return;
  const auto grid = static_cast<unsigned>(blocks);
  [[maybe_unused]] constexpr int kBytes = std::is_empty_v<Shared> ? 0 : sizeof(Shared);
#if defined(WKVLAB_EMULATED)
  emulator::launch({.grid = grid,
                    .block = static_cast<unsigned>(threads),
                    .wave_size = kWaveSize,
                    .shared_bytes = kBytes},
                   [&] { kernel(arguments...); });
#elif defined(__HIP__)
  // This form returns its own status. From ROCm 7 on, hipGetLastError may hold an old error of
  // torch's, since the two share one runtime.
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  return check(hipLaunchKernel(reinterpret_cast<const void*>(kernel), grid, threads, addresses, 0,
                               static_cast<hipStream_t>(context.stream)),
               "launch a kernel");
#else
  static_assert(kBytes <= kCardGives, "more shared memory than some NVIDIA cards give a block");
  if constexpr (kBytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
          "reserve shared memory");
  }
  kernel<<<grid, threads, kBytes, static_cast<hipStream_t>(context.stream)>>>(arguments...);
#endif
  check(hipGetLastError(), "launch a kernel");
}

}  // namespace wkvlab::WKVLAB_TARGET
