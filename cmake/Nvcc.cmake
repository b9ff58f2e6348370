# Enables CUDA, and sets `architectures`. The compiler is the one that CUDACXX or
# CMAKE_CUDA_COMPILER names, else the one in NVIDIA's wheels, else the one on PATH.

include("${CMAKE_CURRENT_LIST_DIR}/Architectures.cmake")

if(NOT DEFINED CMAKE_CUDA_FLAGS)
  set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS}" CACHE STRING "")
endif()

if(CMAKE_CUDA_COMPILER)
  list(GET CMAKE_CUDA_COMPILER 0 nvcc)
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS ignored)
else()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';')"
    OUTPUT_VARIABLE python_paths OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(TRANSFORM python_paths APPEND /nvidia/cu13/bin)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${python_paths} PATHS "$ENV{CUDA_PATH}/bin" REQUIRED)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
endif()

# The wheels' libraries are in lib, and their nvcc looks in lib64.
if(nvcc MATCHES "(.*/nvidia/cu13)/bin/nvcc$")
  string(APPEND CMAKE_CUDA_FLAGS " -L\"${CMAKE_MATCH_1}/lib\"")
endif()

# nvcc 13.0 writes PTX that every CUDA 13 driver takes, but it predates GCC 16 and glibc 2.42. The
# standard is given here for CMake's first trial too, where nvcc and GCC 16 would disagree on it.
string(APPEND CMAKE_CUDA_FLAGS
  " -std=c++20 -allow-unsupported-compiler -I\"${CMAKE_CURRENT_LIST_DIR}/glibc\"")

choose_architectures(architectures "${nvcc}" "${TVM_KERNELS_CUDA_ARCHITECTURES}")
message(STATUS "CUDA architectures: ${architectures}")
set(CMAKE_CUDA_ARCHITECTURES ${architectures})
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
