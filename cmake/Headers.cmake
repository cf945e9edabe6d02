# The header-only libraries that the project uses: an installed copy that is new enough, else a
# pinned release.
include_guard()

set(WKVLAB_RELEASES "https://github.com/xtensor-stack" CACHE STRING
    "Where <library>/archive/<version>.tar.gz is fetched from")

# Unpacks a release in the build folder, and makes `name` a target for its headers.
function(wkvlab_fetch_headers name version sha256 advice)
  set(folder ${PROJECT_BINARY_DIR}/fetched)
  set(archive ${folder}/${name}-${version}.tar.gz)
  set(url ${WKVLAB_RELEASES}/${name}/archive/${version}.tar.gz)
  if(NOT EXISTS ${archive}.unpacked)
    message(STATUS "Fetching ${url}")
    file(DOWNLOAD ${url} ${archive} STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30 TIMEOUT 300)
    list(POP_FRONT status code reason)
    if(code EQUAL 0)
      file(SHA256 ${archive} got)
      set(reason "its SHA-256 is ${got}, not ${sha256}")
    endif()
    if(NOT got STREQUAL sha256)
      file(REMOVE ${archive})
      message(FATAL_ERROR "${name} is not installed or is too old, and fetching ${url} failed: "
                          "${reason}.\nInstall it, then build again:\n${advice}")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder})
    file(TOUCH ${archive}.unpacked)
  endif()
  if(NOT TARGET ${name})  # finding a copy that is too old has made the target
    add_library(${name} INTERFACE IMPORTED)
  endif()
  set_target_properties(${name} PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES ${folder}/${name}-${version}/include)
endfunction()

# Defines the target `xtensor`.
function(wkvlab_find_xtensor)
  find_package(xtensor CONFIG QUIET)
  if(xtensor_VERSION VERSION_GREATER_EQUAL 0.24)
    return()
  endif()
  set(advice "  apt install libxtensor-dev\n  conda install -c conda-forge xtensor")
  wkvlab_fetch_headers(xtensor 0.27.1
    117c192ae3b7c37c0156dedaa88038e0599a6b264666c3c6c2553154b500fe23 "${advice}")
  wkvlab_fetch_headers(xtl 0.8.2
    8fb38d6a5856aab5740d2ccb3d791d289f648d4cc506b94a1338fe5fce100c11 "${advice}")
  target_link_libraries(xtensor INTERFACE xtl)
endfunction()

# Defines the target `xsimd`.
function(wkvlab_find_xsimd)
  find_package(xsimd CONFIG QUIET)
  if(NOT xsimd_VERSION VERSION_GREATER_EQUAL 8.1)  # Ubuntu 22.04 has 7.6
    wkvlab_fetch_headers(xsimd 14.2.0
      21e841ab684b05331e81e7f782431753a029ef7b7d9d6d3ddab837e7782a40ee
      "  apt install libxsimd-dev\n  conda install -c conda-forge xsimd")
  endif()
endfunction()
