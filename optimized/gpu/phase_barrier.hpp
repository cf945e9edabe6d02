// A barrier in shared memory at which some waves arrive without waiting, and others wait without
// arriving. It is NVIDIA's mbarrier, from Ampere on.
#pragma once

#include <cstdint>

#include "optimized/gpu/wave.hpp"

#if defined(WKVLAB_EMULATED)
#include "optimized/gpu/emulator/waiting.hpp"
#endif

namespace wkvlab::WKVLAB_TARGET {

/// A phase ends when the expected number of waves have arrived, and the next begins at once.
class alignas(8) PhaseBarrier {
 public:
  /// By one thread, with a `__syncthreads` before any other use.
  WKVLAB_DEVICE void expect(int waves) {
#if defined(WKVLAB_EMULATED)
    expected_ = waves * kWaveSize;
    arrivals_ = 0;
#elif __CUDA_ARCH__ >= 800
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(waves * kWaveSize)
                 : "memory");
#endif
  }

  // Every lane of the wave must reach each of the calls below.

  /// Each lane arrives for itself, and so orders its own reads and writes before the phase's end.
  WKVLAB_DEVICE void arrive() {
#if defined(WKVLAB_EMULATED)
    ++arrivals_;
    emulator::give_way(true);
#elif __CUDA_ARCH__ >= 800
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
#endif
  }

  /// Waits for the end of a phase, and then sees what the arriving waves wrote. Only its parity is
  /// known, so it must be the present phase or the last. Phase −1 has ended from the start.
  WKVLAB_DEVICE void wait([[maybe_unused]] int phase) const {
#if defined(WKVLAB_EMULATED)
    while (arrivals_ / expected_ % 2 == (phase & 1)) emulator::give_way(false);
#elif __CUDA_ARCH__ >= 800
    asm volatile(
        "{ .reg .pred ended; again:"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"  // this one sleeps for a while
#else
        "mbarrier.test_wait.parity.shared.b64 ended, [%0], %1;"
#endif
        "@!ended bra again; }" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
#endif
  }

 private:
#if defined(__CUDA_ARCH__)
  WKVLAB_DEVICE unsigned address() const {
    return static_cast<unsigned>(__cvta_generic_to_shared(this));
  }
#endif

  std::int32_t expected_, arrivals_;  ///< A card uses these bytes in its own way.
};

}  // namespace wkvlab::WKVLAB_TARGET
