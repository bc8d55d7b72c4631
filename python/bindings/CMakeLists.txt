execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  module.cpp array.cpp rows.cpp loss.cpp sparse.cpp lbfgs.cpp match.cpp)
hotloop_internal(_core)
target_link_libraries(_core PRIVATE hotloop)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Our copy of the CUDA runtime must not meet the one that PyTorch or CuPy has loaded.
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _core LIBRARY DESTINATION hotloop COMPONENT python EXCLUDE_FROM_ALL)
