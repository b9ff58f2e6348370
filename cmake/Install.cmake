# The library, its headers and its CMake package, in one layout for a wheel and a plain install.

if(SKBUILD)
  # libtvm_ffi.so lies in a package beside this one.
  set(tvm_ffi_prefix "")
  set_target_properties(tvm_kernels PROPERTIES INSTALL_RPATH "$ORIGIN/../../tvm_ffi/lib")
else()
  cmake_path(GET tvm_ffi_INCLUDE_DIR PARENT_PATH tvm_ffi_prefix)
  set_target_properties(tvm_kernels PROPERTIES INSTALL_RPATH "$ORIGIN;${tvm_ffi_prefix}/lib")
endif()

include(CMakePackageConfigHelpers)
configure_file(cmake/tvm_kernels-config.cmake.in tvm_kernels-config.cmake @ONLY)
write_basic_package_version_file(tvm_kernels-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS tvm_kernels LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
install(FILES "${PROJECT_BINARY_DIR}/tvm_kernels-config.cmake"
  "${PROJECT_BINARY_DIR}/tvm_kernels-config-version.cmake" DESTINATION lib/cmake/tvm_kernels)
