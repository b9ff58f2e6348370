# Build options. Each can be given to CMake with -D, or to pip as an environment variable.

function(tvm_kernels_option name type default help)
  if(DEFINED ENV{${name}})
    set(default "$ENV{${name}}")
  endif()
  set(${name} "${default}" CACHE ${type} "${help}")
endfunction()

tvm_kernels_option(TVM_KERNELS_CUDA BOOL ON "Build the CUDA back end")
tvm_kernels_option(TVM_KERNELS_CUDA_ARCHITECTURES STRING ""
  "As CMAKE_CUDA_ARCHITECTURES. By default the visible GPUs, or else 80-real;90")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
