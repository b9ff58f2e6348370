# Enables CUDA, and defines the target cuda_runtime. The compiler is the one that CUDACXX or
# CMAKE_CUDA_COMPILER names, else the one in NVIDIA's wheels, else the one on PATH.

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';')"
    OUTPUT_VARIABLE python_paths OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_program(wheel_nvcc nvcc PATHS ${python_paths} PATH_SUFFIXES nvidia/cu13/bin NO_DEFAULT_PATH)
  if(wheel_nvcc)
    set(CMAKE_CUDA_COMPILER "${wheel_nvcc}" CACHE FILEPATH "")
    # The wheels' libraries are in lib, and their nvcc looks in lib64.
    cmake_path(GET wheel_nvcc PARENT_PATH wheel_bin)
    set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS} -L\"${wheel_bin}/../lib\"" CACHE STRING "")
  endif()
endif()

set(architectures ${TVM_KERNELS_CUDA_ARCHITECTURES})
if(NOT architectures)
  execute_process(
    COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" architectures "${capabilities}")
  list(TRANSFORM architectures REPLACE "[.\n]" "")
  list(FILTER architectures EXCLUDE REGEX "^[1-7].$")
  list(REMOVE_DUPLICATES architectures)
endif()
if(NOT architectures)
  set(architectures 80 90)
endif()
message(STATUS "CUDA architectures: ${architectures}")

set(CMAKE_CUDA_ARCHITECTURES ${architectures})
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
set_target_properties(tvm_kernels PROPERTIES
  CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY None CUDA_STANDARD 20
  CUDA_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX)

# The static runtime opens the driver at the first CUDA call, so the library loads without one.
find_library(cudart_static cudart_static REQUIRED
  HINTS "${CMAKE_CUDA_COMPILER_LIBRARY_ROOT}" ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES}
  PATH_SUFFIXES lib lib64)
find_package(Threads REQUIRED)
list(JOIN architectures " " architecture_names)
add_library(cuda_runtime INTERFACE)
target_link_libraries(cuda_runtime INTERFACE "${cudart_static}" Threads::Threads ${CMAKE_DL_LIBS} rt)
target_compile_definitions(cuda_runtime INTERFACE TK_CUDA_ARCHITECTURES="${architecture_names}")
target_compile_options(cuda_runtime INTERFACE
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all;--threads=0>")
