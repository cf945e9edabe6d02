if(NOT TARGET GTest::gtest_main)
  find_package(GTest REQUIRED)
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(wkvlab_tests ${sources})
target_link_libraries(wkvlab_tests PRIVATE wkvlab_c wkvlab_kernels GTest::gtest_main)
wkvlab_precompile_headers(wkvlab_tests <gtest/gtest.h>)
target_compile_options(wkvlab_tests PRIVATE $<$<CONFIG:Release>:-O1>)  # the library does the work
add_test(NAME wkvlab_tests COMMAND wkvlab_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# The tests' own kernels are built for the same targets as the library's.
file(GLOB test_kernels CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.hip)
wkvlab_wrap_sources(emulated_test_kernels cpp ${test_kernels})
get_property(families GLOBAL PROPERTY WKVLAB_FAMILIES)
foreach(family IN LISTS families)
  add_library(wkvlab_tests_${family} OBJECT ${emulated_test_kernels})
  target_link_libraries(wkvlab_tests_${family} PUBLIC wkvlab_reference)
  wkvlab_emulate(wkvlab_tests_${family} ${family})
  target_link_libraries(wkvlab_tests PRIVATE wkvlab_tests_${family})
endforeach()
if(TARGET wkvlab_gpu)
  wkvlab_add_gpu_objects(wkvlab_tests_gpu ${test_kernels})
  target_link_libraries(wkvlab_tests PRIVATE wkvlab_tests_gpu)
endif()

# A learner's kernel needs nothing of the library but the emulator.
wkvlab_wrap_sources(example cpp examples/own_kernel.hip)
add_executable(own_kernel ${example})
target_include_directories(own_kernel PRIVATE ${PROJECT_SOURCE_DIR}/optimized/gpu/emulator/include)
target_link_libraries(own_kernel PRIVATE wkvlab_emulator)
add_test(NAME own_kernel COMMAND own_kernel)
add_test(NAME own_kernel_without_a_barrier COMMAND own_kernel forget)
set_tests_properties(own_kernel_without_a_barrier PROPERTIES PASS_REGULAR_EXPRESSION WRONG)

get_property(instruction_sets GLOBAL PROPERTY WKVLAB_INSTRUCTION_SETS)
foreach(set IN LISTS instruction_sets)
  add_test(NAME simd_isolation_${set} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DSET=${set}
    -DOBJECT=$<TARGET_OBJECTS:wkvlab_simd_${set}> -P ${CMAKE_CURRENT_SOURCE_DIR}/simd_isolation.cmake)
endforeach()
