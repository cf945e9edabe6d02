find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# pip puts pybind11 in a new folder for every build, which would defeat ccache.
file(COPY ${pybind11_INCLUDE_DIR}/pybind11 DESTINATION headers)
set_target_properties(pybind11::pybind11_headers PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/headers)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${sources})
target_link_libraries(_core PRIVATE wkvlab_kernels)
wkvlab_compile_together(_core 16)

function(wkvlab_find_python_package name)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations)"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${name} "${folder}" PARENT_SCOPE)
endfunction()

# DLPack's makers publish its header in apache-tvm-ffi. A build with no network may use torch's copy.
wkvlab_find_python_package(tvm_ffi)
wkvlab_find_python_package(torch)
find_file(WKVLAB_DLPACK_HEADER dlpack.h PATHS "${tvm_ffi}/include/dlpack" "${torch}/include/ATen"
          NO_DEFAULT_PATH NO_CACHE)
if(WKVLAB_DLPACK_HEADER)
  file(STRINGS "${WKVLAB_DLPACK_HEADER}" exchange_api REGEX "struct DLPackExchangeAPI ")
endif()
if(exchange_api)
  file(COPY "${WKVLAB_DLPACK_HEADER}" DESTINATION headers)
  target_compile_definitions(_core PRIVATE WKVLAB_DLPACK)
else()
  message(STATUS "Building without DLPack, so each call on tensors takes a few microseconds more: "
                 "install apache-tvm-ffi, or set WKVLAB_DLPACK_HEADER")
endif()

# JAX's handlers need only the XLA FFI headers, which come with jaxlib. Nothing of XLA is linked.
wkvlab_find_python_package(jaxlib)
# Not cached, since each isolated build has its own jaxlib. A value given with -D is kept.
find_path(WKVLAB_XLA_INCLUDE_DIR xla/ffi/api/ffi.h PATHS "${jaxlib}/include" NO_DEFAULT_PATH NO_CACHE)
if(WKVLAB_XLA_INCLUDE_DIR)
  file(COPY "${WKVLAB_XLA_INCLUDE_DIR}/xla" DESTINATION headers)
  target_compile_definitions(_core PRIVATE WKVLAB_XLA)
else()
  message(STATUS "Building without JAX support: install jaxlib, or set WKVLAB_XLA_INCLUDE_DIR")
endif()

install(TARGETS _core LIBRARY DESTINATION wkvlab COMPONENT python)

# What wkvlab.hip links a learner's kernel with. It is a plain library, and no Python module.
file(GLOB runner_sources CONFIGURE_DEPENDS ../optimized/gpu/runner/*.cpp)
add_library(_runner SHARED ${runner_sources} $<TARGET_OBJECTS:wkvlab_emulator>)
set_target_properties(_runner PROPERTIES PREFIX "" SUFFIX .so)
target_include_directories(_runner PRIVATE ${WKVLAB_ROOT})
target_link_libraries(_runner PRIVATE ${CMAKE_DL_LIBS})
wkvlab_compile_together(_runner 16)
add_dependencies(_core _runner)
install(TARGETS _runner LIBRARY DESTINATION wkvlab COMPONENT python)

# The book, the files that it quotes and the headers of wkvlab.hip, for wkvlab/core/project.py.
install(DIRECTORY ../docs ../notebooks ../optimized ../reference
  DESTINATION wkvlab/project COMPONENT python
  FILES_MATCHING REGEX "[.](md|png|ipynb|h|hpp|cpp|hip)$"
  REGEX "/(docs/book|docs/_ext|__pycache__|[.]ipynb_checkpoints|[.]lab)$" EXCLUDE)

# HIP's runtime has no static form, so a second module serves machines that lack it.
if(WKVLAB_GPU STREQUAL "hip")
  pybind11_add_module(_core_without_hip NO_EXTRAS $<TARGET_OBJECTS:_core>)
  target_link_libraries(_core_without_hip PRIVATE wkvlab_host_kernels)
  add_dependencies(_core_without_hip _core)
  install(TARGETS _core_without_hip LIBRARY DESTINATION wkvlab COMPONENT python)
endif()
