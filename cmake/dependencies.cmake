# Finds Eigen, METIS, OpenMP and CUDA. Only Eigen is required; going without the others is announced.

if(HOTLOOP_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()

# pip supplies Eigen and METIS as cmeel-eigen and cmeel-metis, which unpack into a prefix of their own.
set(pip_prefixes ${CMAKE_PREFIX_PATH} ${Python_SITELIB})
list(TRANSFORM pip_prefixes APPEND /cmeel.prefix)
find_package(Eigen3 QUIET NO_MODULE PATHS ${pip_prefixes})
if(NOT TARGET Eigen3::Eigen)
  message(FATAL_ERROR "hotloop needs Eigen 3.4 or later: install libeigen3-dev (Debian, Ubuntu), "
                      "eigen3-devel (Fedora) or eigen (conda-forge)")
endif()

find_library(METIS_LIBRARY metis HINTS ${pip_prefixes} PATH_SUFFIXES lib)
find_path(METIS_INCLUDE_DIR metis.h HINTS ${pip_prefixes} PATH_SUFFIXES include)
if(METIS_LIBRARY AND METIS_INCLUDE_DIR)
  set(HOTLOOP_METIS_LIBRARIES ${METIS_LIBRARY})
  # METIS 5.2 needs GKlib, and does not know where to find it. Whatever links METIS loads it too.
  cmake_path(GET METIS_LIBRARY PARENT_PATH metis_folder)
  find_library(GKLIB_LIBRARY GKlib PATHS ${metis_folder} NO_DEFAULT_PATH)
  if(GKLIB_LIBRARY)
    list(APPEND HOTLOOP_METIS_LIBRARIES
      -Wl,--push-state,--no-as-needed ${GKLIB_LIBRARY} -Wl,--pop-state)
  endif()
else()
  message(WARNING "hotloop: METIS was not found, so large meshes will take about three times the "
                  "arithmetic. Install libmetis-dev (Debian, Ubuntu) or metis (conda-forge)")
endif()

find_package(Threads REQUIRED)
find_package(OpenMP QUIET COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "hotloop: this compiler has no OpenMP, so CPU calls will use one thread")
endif()

# Sets `why` to the reason that nvcc cannot build the kernels, or to nothing.
function(hotloop_try_cuda why)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE) # Look again next time.
    set(${why} "no working nvcc was found" PARENT_SCOPE)
    return()
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
  if(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(${why} "${CMAKE_CUDA_COMPILER} is of CUDA ${CMAKE_MATCH_1}, and 12.8 or later is needed" PARENT_SCOPE)
    return()
  endif()
  set(trial ${PROJECT_BINARY_DIR}/trial.cu)
  file(WRITE ${trial} "#include <complex>\n#include <span>\n__global__ void trial(std::span<int>) {}\n")
  if(CMAKE_CUDA_HOST_COMPILER)
    set(host_compiler -ccbin ${CMAKE_CUDA_HOST_COMPILER})
  endif()
  execute_process(
    COMMAND ${CMAKE_CUDA_COMPILER} ${host_compiler} -std=c++20 -arch=sm_80 -c ${trial} -o ${trial}.o
    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE errors)
  if(failed)
    set(${why} "nvcc cannot compile C++20 for sm_80:\n${errors}" PARENT_SCOPE)
  else()
    set(${why} "" PARENT_SCOPE)
  endif()
endfunction()

set(HOTLOOP_CUDA_VERSION "")
if(HOTLOOP_CUDA)
  hotloop_try_cuda(no_cuda)
  if(NOT no_cuda)
    set(CMAKE_CUDA_ARCHITECTURES OFF) # library.cmake passes -gencode itself.
    enable_language(CUDA)
    find_package(CUDAToolkit REQUIRED)
    file(WRITE ${PROJECT_BINARY_DIR}/cuda_toolkit.txt ${CUDAToolkit_BIN_DIR}/..) # For the linter.
    set(HOTLOOP_CUDA_VERSION ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR})
  elseif(HOTLOOP_CUDA STREQUAL AUTO)
    message(WARNING "hotloop: building for the CPU only, because ${no_cuda}")
  else()
    message(FATAL_ERROR "hotloop: HOTLOOP_CUDA is ${HOTLOOP_CUDA}, but ${no_cuda}")
  endif()
else()
  message(STATUS "hotloop: building for the CPU only, because HOTLOOP_CUDA is ${HOTLOOP_CUDA}")
endif()
