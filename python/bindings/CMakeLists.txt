execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

if(HOTLOOP_WHEEL)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(_core ${abi} NB_SUPPRESS_WARNINGS NOMINSIZE
  module.cpp array.cpp call.cpp host_scratch.cpp program.cpp tensors.cpp rows.cpp rows_layers.cpp
  rows_tables.cpp loss.cpp head.cpp sparse.cpp lbfgs.cpp fit.cpp match.cpp grid.cpp)
hotloop_internal(_core)

# Only jaxlib's headers are used, so it is found without being imported.
execute_process(COMMAND ${Python_EXECUTABLE} -c
  "import importlib.util as u; print(*u.find_spec('jaxlib').submodule_search_locations)"
  OUTPUT_VARIABLE jaxlib_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
set(xla_header ${jaxlib_folder}/include/xla/ffi/api/c_api.h)
if(EXISTS ${xla_header})
  file(STRINGS ${xla_header} xla_is_recent REGEX "^#define XLA_FFI_API_MINOR ([3-9]|[1-9][0-9])")
endif()
if(xla_is_recent)
  target_sources(_core PRIVATE xla.cpp)
  target_include_directories(_core SYSTEM PRIVATE ${jaxlib_folder}/include)
else()
  message(WARNING "hotloop: jaxlib 0.10 or later was not found, so hotloop.jax will not work")
  target_sources(_core PRIVATE no_xla.cpp)
endif()

# Objectives and models are compiled with the solvers' headers at run time. The module carries their
# text, so that they cannot differ from the ones that it was built with.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
  ${PROJECT_SOURCE_DIR}/include/hotloop/detail/*.hpp)
foreach(header core/inline fit/status lbfgs/dual lbfgs/problem lbfgs/status)
  list(APPEND headers hotloop/${header}.hpp)
endforeach()
set(embedded "")
function(embed folder name)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/${name})
  file(READ ${folder}/${name} text)
  set(embedded "${embedded}{\"${name}\", R\"header(${text})header\"},\n" PARENT_SCOPE)
endfunction()
foreach(header IN LISTS headers)
  embed(${PROJECT_SOURCE_DIR}/include ${header})
endforeach()
embed(${CMAKE_CURRENT_SOURCE_DIR} objective_prelude.hpp)
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/headers.inc CONTENT "@embedded@" @ONLY)

target_link_libraries(_core PRIVATE hotloop)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # Our copy of the CUDA runtime must not meet the one that PyTorch or CuPy has loaded.
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
  # A RUNPATH, unlike an RPATH, would hide the interpreter's own. In conda, the system's libstdc++
  # would then be loaded, and be too old for PyTorch.
  target_link_options(_core PRIVATE LINKER:--disable-new-dtags)
endif()
# pip's METIS is installed beside the package, and the copy that was linked may be a temporary one.
if(metis_folder MATCHES "/cmeel.prefix/lib$")
  set_property(TARGET _core PROPERTY
    INSTALL_RPATH $ORIGIN/../cmeel.prefix/lib ${Python_SITELIB}/cmeel.prefix/lib)
else()
  set_property(TARGET _core PROPERTY INSTALL_RPATH_USE_LINK_PATH ON)
endif()
if(HOTLOOP_WHEEL)
  # auditwheel would rename OpenMP's library. Under its own name, a process loads only one copy, and
  # so hotloop and PyTorch share their threads.
  file(REAL_PATH ${OpenMP_gomp_LIBRARY} gomp)
  install(FILES ${gomp} RENAME libgomp.so.1 DESTINATION hotloop COMPONENT python EXCLUDE_FROM_ALL)
  set_property(TARGET _core APPEND PROPERTY INSTALL_RPATH $ORIGIN)
endif()
install(TARGETS _core LIBRARY DESTINATION hotloop COMPONENT python EXCLUDE_FROM_ALL)

# The stub is written from the module itself, and mypy reads the installed one.
set(stub ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi)
add_custom_command(TARGET _core POST_BUILD BYPRODUCTS ${stub} VERBATIM
  COMMAND ${Python_EXECUTABLE} -m nanobind.stubgen -q -i $<TARGET_FILE_DIR:_core> -m _core -o ${stub})
install(FILES ${stub} DESTINATION hotloop COMPONENT python EXCLUDE_FROM_ALL)
