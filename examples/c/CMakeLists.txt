cmake_minimum_required(VERSION 3.26)
project(rms_norm_example LANGUAGES C)

find_package(tvm_kernels 0.1 REQUIRED)
add_executable(rms_norm rms_norm.c)
target_link_libraries(rms_norm PRIVATE tvm_kernels::tvm_kernels)
