# Builds `hip_sources` for the emulator's families and for a GPU.

# CMake gives a file one language, so each further one gets a one-line file that includes it.
function(wkvlab_wrap_sources result extension)
  set(wrappers)
  foreach(source IN LISTS ARGN)
    set(wrapper ${PROJECT_BINARY_DIR}/wrappers/${source}.${extension})
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${source}\"  // NOLINT\n")
    list(APPEND wrappers ${wrapper})
  endforeach()
  set(${result} ${wrappers} PARENT_SCOPE)
endfunction()

# Makes a target's sources compile as HIP for the emulator of one family.
function(wkvlab_emulate target family)
  string(TOUPPER ${family} macro)
  target_compile_definitions(${target} PRIVATE
    WKVLAB_EMULATED=${family} WKVLAB_TARGET=emulated_${family} WKVLAB_${macro})
  # Kernels reinterpret shared memory freely, as GPU compilers allow.
  target_compile_options(${target} PRIVATE -fno-strict-aliasing $<$<CONFIG:Release>:-O1>)
endfunction()

# An object library of HIP sources, named from the project's root, for the real GPU.
function(wkvlab_add_gpu_objects target)
  if(WKVLAB_GPU STREQUAL "cuda")
    if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake knows it from 3.25.2 on
      set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 PARENT_SCOPE)
    endif()
    wkvlab_wrap_sources(sources cu ${ARGN})
    add_library(${target} OBJECT ${sources})
    set_target_properties(${target} PROPERTIES
      CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON CUDA_EXTENSIONS OFF)
    target_compile_options(${target} PRIVATE --expt-relaxed-constexpr)
  else()
    list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE sources)
    add_library(${target} OBJECT ${sources})
    set_target_properties(${target} PROPERTIES HIP_STANDARD 20 HIP_EXTENSIONS OFF)
    # Past a limit on a kernel's branches, clang stops inlining its lambdas, whose tiles then leave
    # the registers.
    target_compile_options(${target} PRIVATE "SHELL:-mllvm -amdgpu-inline-max-bb=0")
    # clang lists only what the host pass includes, and each family has a header of its own.
    file(GLOB family_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/optimized/gpu/arch/*.hpp)
    set_source_files_properties(${sources} PROPERTIES OBJECT_DEPENDS "${family_headers}")
  endif()
  target_link_libraries(${target} PUBLIC wkvlab_reference)
endfunction()

set(known_families nvidia cdna rdna3 rdna4)
string(REPLACE "," ";" families "${WKVLAB_EMULATED_FAMILIES}")
if(families STREQUAL "all")
  set(families ${known_families})
endif()
list(REMOVE_DUPLICATES families)
set_property(GLOBAL PROPERTY WKVLAB_FAMILIES ${families})

wkvlab_wrap_sources(emulated_sources cpp ${hip_sources})
foreach(family IN LISTS families)
  if(NOT family IN_LIST known_families)
    message(FATAL_ERROR
      "WKVLAB_EMULATED_FAMILIES must be all, or any of ${known_families}; got '${family}'")
  endif()
  wkvlab_add_objects(wkvlab_emulated_${family} ${emulated_sources})
  wkvlab_emulate(wkvlab_emulated_${family} ${family})
  wkvlab_precompile_headers(wkvlab_emulated_${family} <optimized/gpu/backend.hpp>)
endforeach()

if(WKVLAB_GPU STREQUAL "cuda")
  wkvlab_add_gpu_objects(wkvlab_gpu ${hip_sources})
  # Static, so that the library loads on a machine with neither CUDA nor a driver.
  target_link_libraries(wkvlab_gpu PUBLIC CUDA::cudart_static)
elseif(WKVLAB_GPU STREQUAL "hip")
  wkvlab_add_gpu_objects(wkvlab_gpu ${hip_sources})
  find_library(WKVLAB_HIP_RUNTIME amdhip64 REQUIRED
               HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT} PATH_SUFFIXES lib lib64)
  target_link_libraries(wkvlab_gpu PUBLIC ${WKVLAB_HIP_RUNTIME})
  cmake_path(GET WKVLAB_HIP_RUNTIME PARENT_PATH rocm_libraries)  # seldom on the loader's path
  target_link_options(wkvlab_gpu INTERFACE LINKER:-rpath,${rocm_libraries})
  # For the resource report of `make amd`.
  file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/hip_objects.txt
       CONTENT "$<JOIN:$<TARGET_OBJECTS:wkvlab_gpu>,\n>\n")
endif()
if(TARGET wkvlab_gpu)
  target_link_libraries(wkvlab_kernels INTERFACE wkvlab_gpu $<TARGET_OBJECTS:wkvlab_gpu>)
endif()
