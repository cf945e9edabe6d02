// The kernels are written in HIP. This header makes that one source build three ways, and says
// which family of GPUs a compilation is for:
//
//   WKVLAB_NVIDIA   32 lanes, mma          WKVLAB_RDNA3   32 lanes, WMMA (gfx11)
//   WKVLAB_CDNA     64 lanes, MFMA         WKVLAB_RDNA4   32 lanes, WMMA (gfx12)
//
// None is defined for an AMD card without these instructions. Each build has its own namespace,
// wkvlab::WKVLAB_TARGET, so that one library can hold a GPU build beside several emulated ones.
#pragma once

#if defined(WKVLAB_EMULATED)  // the build also defines WKVLAB_TARGET and the family

#include "optimized/gpu/emulator/hip_names.hpp"

#elif defined(__HIP__)

#include <hip/hip_runtime.h>
#define WKVLAB_TARGET hip
// The host pass sees no architecture. It only has to parse the kernels, so any family will do.
#if !defined(__HIP_DEVICE_COMPILE__) || defined(__gfx90a__) || defined(__gfx940__) || \
    defined(__gfx941__) || defined(__gfx942__) || defined(__gfx950__)
#define WKVLAB_CDNA
#elif defined(__GFX11__) && __has_builtin(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32)
#define WKVLAB_RDNA3
#elif defined(__gfx1200__) || defined(__gfx1201__) || defined(__gfx12_generic__)
#define WKVLAB_RDNA4
#endif

#elif defined(__CUDACC__)

#include <cuda_runtime.h>
#define WKVLAB_TARGET cuda
#define WKVLAB_NVIDIA

#define hipDeviceProp_t cudaDeviceProp
#define hipError_t cudaError_t
#define hipFuncAttributes cudaFuncAttributes
#define hipFuncGetAttributes cudaFuncGetAttributes
#define hipFree cudaFree
#define hipGetDevice cudaGetDevice
#define hipGetDeviceCount cudaGetDeviceCount
#define hipGetDeviceProperties cudaGetDeviceProperties
#define hipGetErrorString cudaGetErrorString
#define hipGetLastError cudaGetLastError
#define hipMalloc cudaMalloc
#define hipMemcpy cudaMemcpy
#define hipMemcpyDeviceToHost cudaMemcpyDeviceToHost
#define hipMemcpyHostToDevice cudaMemcpyHostToDevice
#define hipSetDevice cudaSetDevice
#define hipStream_t cudaStream_t
#define hipSuccess cudaSuccess

#else
#error "Compile this file as HIP, as CUDA, or with WKVLAB_EMULATED."
#endif

namespace wkvlab::WKVLAB_TARGET {
#if defined(__CUDA_ARCH__)
inline constexpr bool kCompiledForMatrixCores = __CUDA_ARCH__ >= 800;
#elif defined(WKVLAB_NVIDIA) || defined(WKVLAB_CDNA) || defined(WKVLAB_RDNA3) || \
    defined(WKVLAB_RDNA4)
inline constexpr bool kCompiledForMatrixCores = true;
#else
inline constexpr bool kCompiledForMatrixCores = false;
#endif
}  // namespace wkvlab::WKVLAB_TARGET

#define WKVLAB_DEVICE __device__ __forceinline__

// Arrays stay in registers only if every index is a constant. The emulator does not care, and
// compiles much faster with its loops rolled.
#if defined(WKVLAB_EMULATED)
#define WKVLAB_UNROLL
#define WKVLAB_NO_UNROLL
#else
#define WKVLAB_UNROLL _Pragma("unroll")
#define WKVLAB_NO_UNROLL _Pragma("unroll 1")
#endif
