# Installs the C++ library for find_package(hotloop). A wheel takes only the component "python".

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hotloop)
configure_package_config_file(cmake/hotloopConfig.cmake.in hotloopConfig.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(hotloopConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS hotloop EXPORT hotloopTargets COMPONENT library)
install(DIRECTORY include/hotloop DESTINATION include COMPONENT library)
install(EXPORT hotloopTargets NAMESPACE hotloop:: DESTINATION ${package_dir} COMPONENT library)
install(FILES ${PROJECT_BINARY_DIR}/hotloopConfig.cmake
              ${PROJECT_BINARY_DIR}/hotloopConfigVersion.cmake
        DESTINATION ${package_dir} COMPONENT library)
