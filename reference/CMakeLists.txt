# The reference also builds alone, with only a compiler and xtensor: cmake -S reference -B build/alone
if(NOT COMMAND wkvlab_find_xtensor)
  cmake_minimum_required(VERSION 3.21)
  project(wkvlab_reference LANGUAGES CXX)
  include(../cmake/Settings.cmake)
endif()
wkvlab_find_xtensor()

file(GLOB sources CONFIGURE_DEPENDS *.cpp */*.cpp)
add_library(wkvlab_reference STATIC ${sources})
target_include_directories(wkvlab_reference PUBLIC ${WKVLAB_ROOT})
target_compile_features(wkvlab_reference INTERFACE cxx_std_20)
target_link_libraries(wkvlab_reference PRIVATE xtensor)
wkvlab_compile_together(wkvlab_reference 24)
