# Compiler settings for every target.
include_guard()
include(${CMAKE_CURRENT_LIST_DIR}/Headers.cmake)

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH WKVLAB_ROOT)
if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<PLATFORM_ID:Linux>>:-fno-semantic-interposition>")

# The standard library's headers would otherwise take up to half of a target's time to compile.
# Further arguments name more headers.
function(wkvlab_precompile_headers target)
  target_precompile_headers(${target} PRIVATE <algorithm> <array> <bit> <cmath> <cstring>
    <functional> <numeric> <optional> <span> <sstream> <string> <utility> <vector> ${ARGN})
  # ccache cannot use a precompiled header that holds the time of its making.
  target_compile_options(${target} PRIVATE
    "$<$<CXX_COMPILER_ID:Clang,AppleClang>:SHELL:-Xclang -fno-pch-timestamp>")
endfunction()

# Compiles a target's sources `count` at a time, so that the templates they share are instantiated
# once. Their local names must then differ, or lie in different namespaces. UNITY_BUILD would name
# them by absolute paths, and ccache could then not serve another copy of the sources.
function(wkvlab_compile_together target count)
  get_target_property(sources ${target} SOURCES)
  set(compiled ${sources})
  list(FILTER compiled EXCLUDE REGEX "[.]cpp$")
  list(FILTER sources INCLUDE REGEX "[.]cpp$")
  list(LENGTH sources total)
  math(EXPR last "${total} - 1")
  foreach(first RANGE 0 ${last} ${count})
    list(SUBLIST sources ${first} ${count} members)
    set(content)
    foreach(source IN LISTS members)
      file(RELATIVE_PATH source ${WKVLAB_ROOT} ${source})
      string(APPEND content "#include \"${source}\"\n")
    endforeach()
    set(batch ${CMAKE_CURRENT_BINARY_DIR}/batches/${target}_${first}.cpp)
    file(CONFIGURE OUTPUT ${batch} CONTENT "${content}")
    list(APPEND compiled ${batch})
  endforeach()
  set_property(TARGET ${target} PROPERTY SOURCES ${compiled})
endfunction()

# A target's object files, without the precompiled header that CMake counts among them.
function(wkvlab_objects_of result target)
  set(${result} "$<FILTER:$<TARGET_OBJECTS:${target}>,EXCLUDE,[.][gp]ch$>" PARENT_SCOPE)
endfunction()

find_program(CCACHE ccache)
if(CCACHE)
  # With a base directory, ccache serves every copy of the sources, wherever it lies. But clang's
  # precompiled headers hold the paths of the copy that made them.
  set(ccache_CUDA CCACHE_BASEDIR=${WKVLAB_ROOT})
  set(ccache_HIP ${ccache_CUDA})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(ccache_CXX ${ccache_CUDA})
  endif()
  # The first saves a run of the preprocessor, and the second is for precompiled headers.
  list(APPEND ccache_CXX CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros)
  foreach(language CXX CUDA HIP)
    if(NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
      set(CMAKE_${language}_COMPILER_LAUNCHER env ${ccache_${language}} ${CCACHE})
    endif()
  endforeach()
endif()
