# Finds tvm-ffi, and with it dlpack.h, in the Python package apache-tvm-ffi.

if(NOT tvm_ffi_ROOT AND NOT tvm_ffi_DIR)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
    OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(tvm_ffi CONFIG REQUIRED)
