find_package(GTest QUIET)
if(NOT TARGET GTest::gmock)
  message(FATAL_ERROR "hotloop's C++ tests need GoogleTest: install libgtest-dev and libgmock-dev "
                      "(Debian, Ubuntu), gmock-devel (Fedora) or gmock (conda-forge)")
endif()

# Sends a program's calls of each named function to its own __wrap_<name>.
function(hotloop_wrap target)
  list(TRANSFORM ARGN PREPEND LINKER:--wrap=)
  target_link_options(${target} PRIVATE ${ARGN})
endfunction()

add_executable(hotloop_tests
  main.cpp
  harness/allocations.cpp harness/harness_test.cpp harness/promises.cpp harness/trial.cpp
  core/call_test.cpp core/core_test.cpp core/lifetime_test.cpp
  rows/experts/experts_test.cpp rows/graph/graph_test.cpp rows/tables/tables_test.cpp
  rows/move/move_test.cpp rows/route/route_test.cpp rows/bag/bag_test.cpp
  rows/scatter_add/scatter_add_test.cpp
  loss/cross_entropy/cross_entropy_test.cpp loss/head/head_test.cpp
  loss/router/router_test.cpp loss/shards/shards_test.cpp
  sparse/analysis/pivots_test.cpp sparse/checking/inspection_test.cpp
  sparse/frontal/tiles_test.cpp sparse/kinds_test.cpp sparse/planless/planless_test.cpp
  sparse/lockstep/program_test.cpp sparse/number_test.cpp sparse/options_test.cpp sparse/solve_test.cpp
  lbfgs/history/history_test.cpp lbfgs/shifted/shifted_test.cpp lbfgs/solver/minimize_test.cpp
  lbfgs/solver/solver_test.cpp lbfgs/whole/functor_test.cu
  fit/fit_test.cu
  match/batch_test.cpp match/search/index_test.cpp
  match/search/rounding_test.cpp match/search/search_test.cpp match/tools_test.cpp
  grid/power_flow_test.cpp)
hotloop_internal(hotloop_tests)
target_include_directories(hotloop_tests PRIVATE .)
# The tests take longer to compile than to run.
target_compile_options(hotloop_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
target_link_libraries(hotloop_tests PRIVATE hotloop GTest::gmock)
hotloop_wrap(hotloop_tests malloc calloc realloc aligned_alloc memalign posix_memalign mmap)
if(HOTLOOP_CUDA_VERSION)
  target_sources(hotloop_tests PRIVATE harness/gpu_allocations.cpp harness/stream.cpp)
  hotloop_wrap(hotloop_tests cudaMalloc cudaMallocFromPoolAsync)
  target_link_libraries(hotloop_tests PRIVATE CUDA::cudart_static)
  target_compile_options(hotloop_tests PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
else()
  target_sources(hotloop_tests PRIVATE harness/no_stream.cpp)
  set_source_files_properties(lbfgs/whole/functor_test.cu fit/fit_test.cu PROPERTIES LANGUAGE CXX)
endif()

# A test's name ends in its device. The CPU's are run once for each instruction set.
foreach(isa IN LISTS HOTLOOP_ISAS)
  add_test(NAME cpu_${isa} COMMAND hotloop_tests --gtest_filter=-*/cuda)
  set_tests_properties(cpu_${isa} PROPERTIES ENVIRONMENT HOTLOOP_ISA=${isa} SKIP_RETURN_CODE 77)
  add_test(NAME symbols_${isa}
    COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
            "-DOBJECTS=$<TARGET_OBJECTS:hotloop_${isa}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/symbols.cmake)
endforeach()
add_test(NAME gpu COMMAND hotloop_tests --gtest_filter=*.*/cuda)
add_test(NAME gpu_portable
  COMMAND hotloop_tests --gtest_filter=CrossEntropy.*/cuda:Index.*/cuda:Nearest.*/cuda:Scatter.*/cuda)
set_tests_properties(gpu_portable PROPERTIES ENVIRONMENT HOTLOOP_GPU_PATH=portable)
add_test(NAME gpu_small COMMAND hotloop_tests --gtest_filter=*.*/cuda)
set_tests_properties(gpu_small PROPERTIES ENVIRONMENT HOTLOOP_GPU_PATH=small)

if(HOTLOOP_CUDA_VERSION)
  add_executable(hotloop_several_gpus_test core/several_gpus_test.cpp)
  hotloop_internal(hotloop_several_gpus_test)
  target_link_libraries(hotloop_several_gpus_test PRIVATE hotloop GTest::gtest_main CUDA::cudart_static)
  hotloop_wrap(hotloop_several_gpus_test
    cudaDeviceGetAttribute cudaFree cudaGetDevice cudaGetDeviceCount cudaGetDriverEntryPointByVersion
    cudaMalloc cudaSetDevice)
  add_test(NAME several_gpus COMMAND hotloop_several_gpus_test)
endif()

enable_language(C)
add_executable(hotloop_c_test loss/c_api_test.c)
target_link_libraries(hotloop_c_test PRIVATE hotloop)
if(HOTLOOP_CUDA_VERSION)
  target_compile_definitions(hotloop_c_test PRIVATE WITH_CUDA)
  target_link_libraries(hotloop_c_test PRIVATE CUDA::cudart_static)
endif()
add_test(NAME c_entry_points COMMAND hotloop_c_test)
set_tests_properties(gpu gpu_portable gpu_small c_entry_points PROPERTIES SKIP_RETURN_CODE 77)

add_test(NAME installed_package
  COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLES=${PROJECT_SOURCE_DIR}/examples/cpp
          -DCOMPILER=${CMAKE_CXX_COMPILER} -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
