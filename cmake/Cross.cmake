# What the builds of scripts/cross need, and a build on the machine itself does not.
include_guard(GLOBAL)

if(APPLE)
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)  # zig's linker makes no bundles
  return()
endif()

# The installed GoogleTest is built for this machine, so its source is compiled.
set(googletest /usr/src/googletest/googletest)
add_library(gtest_main STATIC ${googletest}/src/gtest-all.cc ${googletest}/src/gtest_main.cc)
target_include_directories(gtest_main SYSTEM PUBLIC ${googletest}/include PRIVATE ${googletest})
add_library(GTest::gtest_main ALIAS gtest_main)
