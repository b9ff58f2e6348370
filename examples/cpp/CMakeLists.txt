cmake_minimum_required(VERSION 3.26)
project(decode_step_example LANGUAGES CXX)

find_package(tvm_kernels 0.1 REQUIRED)
add_executable(decode_step decode_step.cc)
target_compile_features(decode_step PRIVATE cxx_std_20)
target_link_libraries(decode_step PRIVATE tvm_kernels::tvm_kernels)

# With a toolkit, the step runs on the GPU wherever there is one.
find_package(CUDAToolkit QUIET)
if(TARGET CUDA::cudart_static)
  target_compile_definitions(decode_step PRIVATE WITH_CUDA)
  target_link_libraries(decode_step PRIVATE CUDA::cudart_static)
endif()
