// A wave (NVIDIA's warp) is the group of threads that execute together.
#pragma once

#include "optimized/gpu/vendor.hpp"

namespace wkvlab::WKVLAB_TARGET {

/// For device code only: one AMD binary serves cards of both sizes, so the host cannot know it.
#if defined(WKVLAB_CDNA) || defined(__GFX8__) || defined(__GFX9__)
inline constexpr int kWaveSize = 64;
#else
inline constexpr int kWaveSize = 32;
#endif

WKVLAB_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
WKVLAB_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWaveSize); }
WKVLAB_DEVICE int wave_index() {
  const auto wave = static_cast<int>(threadIdx.x / kWaveSize);
#if defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_readfirstlane(wave);  // so that what follows from it is scalar
#else
  return wave;
#endif
}

// Every lane of the wave must reach each of the calls below.

/// Makes what the wave's lanes wrote to shared memory visible to each other.
WKVLAB_DEVICE void sync_wave() {
#if defined(WKVLAB_EMULATED)
  emulator::sync_wave();
#elif defined(__HIP__)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
#else
  __syncwarp();
#endif
}

/// `__syncthreads` for a block whose teams of waves reach it from different places in the code.
WKVLAB_DEVICE void sync_teams() {
#if defined(__CUDA_ARCH__)
  asm volatile("barrier.sync 0;" ::: "memory");
#else
  __syncthreads();
#endif
}

/// The value held by the lane whose index differs from this one's in the bits of `distance`.
template <class T>
WKVLAB_DEVICE T shuffle_xor(T value, int distance) {
#if defined(__HIP__) || defined(WKVLAB_EMULATED)
  return __shfl_xor(value, distance);
#else
  return __shfl_xor_sync(~0U, value, distance);
#endif
}

/// The sum over each aligned group of `lanes` lanes, a power of two, given to all of them.
template <class T>
WKVLAB_DEVICE T sum_over_lanes(T value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

}  // namespace wkvlab::WKVLAB_TARGET
