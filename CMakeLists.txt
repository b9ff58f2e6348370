cmake_minimum_required(VERSION 3.26)
project(tvm_kernels VERSION 0.2.0 LANGUAGES CXX)

include(cmake/Options.cmake)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python COMPONENTS Interpreter REQUIRED)
find_package(OpenMP COMPONENTS CXX REQUIRED)
include(cmake/TvmFfi.cmake)

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/ffi/*.cc csrc/ops/*/op*.cc)
file(GLOB cpu_runtime_sources CONFIGURE_DEPENDS csrc/cpu/*.cc)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/ops/*/cpu.cc csrc/matmul/cpu.cc)
file(GLOB cpu_once_sources CONFIGURE_DEPENDS csrc/ops/*/cpu_once.cc)

# Results are specified rounding by rounding, so no compiler may fuse a multiply with an add.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc include)
target_compile_options(settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wno-psabi>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;--expt-relaxed-constexpr>")

add_library(tvm_kernels SHARED ${binding_sources} ${cpu_runtime_sources})
target_link_libraries(tvm_kernels PRIVATE
  settings tvm_ffi::shared OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(tvm_kernels PRIVATE LINKER:--no-undefined
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)

# Reading the standard headers would take a third of the C++ compiler's time.
set(common_headers <algorithm> <cmath> <functional> <optional> <span> <sstream> <vector>)
target_precompile_headers(tvm_kernels PRIVATE ${common_headers})

# The kernels, once per instruction set. The order matters: of an inline function that several sets
# emit, the linker keeps the first copy, which must be the one that runs on the most processors.
function(add_cpu_kernels isa)
  add_library(cpu_${isa} OBJECT ${cpu_sources})
  target_link_libraries(cpu_${isa} PRIVATE settings)
  target_compile_definitions(cpu_${isa} PRIVATE TK_ISA=k${isa})
  target_compile_options(cpu_${isa} PRIVATE ${ARGN})
  target_precompile_headers(cpu_${isa} PRIVATE ${common_headers} csrc/cpu/vector.h)
  target_link_libraries(tvm_kernels PRIVATE "$<FILTER:$<TARGET_OBJECTS:cpu_${isa}>,INCLUDE,\\.o$>")
  add_dependencies(tvm_kernels cpu_${isa})
endfunction()

add_cpu_kernels(Baseline)
target_sources(cpu_Baseline PRIVATE ${cpu_once_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # On Skylake and its successors up to Cascade Lake, a jump across a 32-byte boundary keeps its
  # loop out of the decoded cache, so a kernel's speed would depend on where its code falls.
  include(CheckCompilerFlag)
  check_compiler_flag(CXX -Wa,-mbranches-within-32B-boundaries can_align_jumps)
  if(can_align_jumps)
    list(APPEND avx2 -Wa,-mbranches-within-32B-boundaries)
  endif()
  add_cpu_kernels(Avx2 ${avx2})
  add_cpu_kernels(Avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # GCC 12's intrinsics make an undefined operand by `__Y = __Y`, and then warn of it. The pragma in
  # cpu/vector.h does not outlast precompiling. Other uninitialised variables are still reported.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    target_compile_options(cpu_Avx512 PRIVATE -Wno-init-self)
  endif()
endif()

if(TVM_KERNELS_CUDA)
  include(cmake/Cuda.cmake)
else()
  target_compile_definitions(tvm_kernels PRIVATE TK_WITH_CUDA=0 TK_WITH_SM90=0)
  target_sources(tvm_kernels PRIVATE csrc/cuda/absent.cc)
endif()

include(cmake/Install.cmake)
