# A project of its own, as a user's would be: it finds the installed library.
cmake_minimum_required(VERSION 3.25)
project(hotloop_examples LANGUAGES CXX)

find_package(hotloop REQUIRED)

add_executable(batched_solve batched_solve.cpp)
target_link_libraries(batched_solve PRIVATE hotloop::hotloop)

add_executable(embedding_step embedding_step.cpp)
target_link_libraries(embedding_step PRIVATE hotloop::hotloop)

add_executable(rebuild_patches rebuild_patches.cpp)
target_link_libraries(rebuild_patches PRIVATE hotloop::hotloop)

add_executable(train_step train_step.cpp)
target_link_libraries(train_step PRIVATE hotloop::hotloop)

# A model that is compiled into the solver reaches a GPU only through nvcc.
if(CUDAToolkit_FOUND)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  set(CMAKE_CUDA_ARCHITECTURES 80)
  enable_language(CUDA)
  set_source_files_properties(fit_curves.cpp PROPERTIES LANGUAGE CUDA COMPILE_OPTIONS -std=c++20)
endif()
add_executable(fit_curves fit_curves.cpp)
target_link_libraries(fit_curves PRIVATE hotloop::hotloop)
