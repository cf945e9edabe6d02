# Kernels register themselves as the library loads, and nothing refers to them by name. So they are
# object libraries: a linker would drop them from an archive. Link `wkvlab_kernels` to get them all.
add_library(wkvlab_kernels INTERFACE)
add_library(wkvlab_host_kernels INTERFACE)  # all but the GPU's
target_link_libraries(wkvlab_kernels INTERFACE wkvlab_host_kernels)
function(wkvlab_add_objects target)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PUBLIC wkvlab_reference)
  wkvlab_objects_of(objects ${target})
  target_link_libraries(wkvlab_host_kernels INTERFACE ${target} ${objects})
endfunction()

file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.cpp wkv5/*.cpp */staged.cpp)
wkvlab_add_objects(wkvlab_runtime ${runtime_sources})
wkvlab_compile_together(wkvlab_runtime 16)
file(GLOB emulator_sources CONFIGURE_DEPENDS gpu/emulator/*.cpp)
wkvlab_add_objects(wkvlab_emulator ${emulator_sources})
include(Simd)

file(GLOB_RECURSE hip_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.hip)
include(Gpu)
