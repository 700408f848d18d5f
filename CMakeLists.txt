cmake_minimum_required(VERSION 3.22)
project(bigru_rt LANGUAGES CXX)

option(BIGRU_WERROR "Treat compiler warnings as errors" OFF)
option(BIGRU_PYTHON "Build the Python extension" ON)
option(BIGRU_SELFTEST "Build the C++ self-test, which needs no Python" OFF)
set(BIGRU_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")
set(BIGRU_CUDA AUTO CACHE STRING "Build the CUDA extension: AUTO (where nvcc is found), ON or OFF")
set_property(CACHE BIGRU_CUDA PROPERTY STRINGS AUTO ON OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# Contraction is off so that the source decides every rounding, which bit-identical results depend on.
add_library(bigru_options INTERFACE)
target_include_directories(bigru_options INTERFACE csrc)
target_compile_options(bigru_options INTERFACE
  -Wall -Wextra $<$<BOOL:${BIGRU_WERROR}>:-Werror> -ffp-contract=off -fno-math-errno)
if(BIGRU_SANITIZE)
  target_compile_options(bigru_options INTERFACE -fsanitize=${BIGRU_SANITIZE} -fno-sanitize-recover=all -g1)
  target_link_options(bigru_options INTERFACE -fsanitize=${BIGRU_SANITIZE})
endif()

file(GLOB engine_sources CONFIGURE_DEPENDS csrc/program/*.cpp csrc/session/*.cpp csrc/cpu/*.cpp)
add_library(bigru_engine STATIC ${engine_sources} csrc/cpu/kernels/dispatch.cpp)
target_link_libraries(bigru_engine PUBLIC bigru_options Threads::Threads)

# The one kernel source, built for an instruction set with the flags that follow its name.
function(bigru_add_kernels name)
  add_library(bigru_${name} OBJECT csrc/cpu/kernels/table.cpp)
  target_link_libraries(bigru_${name} PRIVATE bigru_options)
  target_compile_definitions(bigru_${name} PRIVATE BIGRU_ISA=${name})
  target_compile_options(bigru_${name} PRIVATE ${ARGN})
  target_sources(bigru_engine PRIVATE $<TARGET_OBJECTS:bigru_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # GCC 12 warns about the undefined vectors in its own AVX-512 header.
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  bigru_add_kernels(sse2)
  bigru_add_kernels(avx2 -mavx2 -mfma)
  bigru_add_kernels(avx512 ${avx512})
  bigru_add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  bigru_add_kernels(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  bigru_add_kernels(neon)
  bigru_add_kernels(neon_dot -march=armv8.2-a+dotprod)
  bigru_add_kernels(neon_bf16 -march=armv8.2-a+dotprod+bf16)
else()
  message(WARNING "There are no kernels for ${CMAKE_SYSTEM_PROCESSOR}; bigru_rt will use its PyTorch backend.")
  set_target_properties(bigru_engine PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()

if(BIGRU_SELFTEST)
  file(GLOB selftest_sources CONFIGURE_DEPENDS csrc/selftest/*.cpp)
  add_executable(bigru_selftest ${selftest_sources})
  target_link_libraries(bigru_selftest PRIVATE bigru_engine)
endif()

if(BIGRU_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
    OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_hint})
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  set_target_properties(_native PROPERTIES UNITY_BUILD ON)  # most of the time goes into reading pybind11
  target_link_libraries(_native PRIVATE bigru_engine)
  install(TARGETS _native LIBRARY DESTINATION bigru_rt)

  if(NOT BIGRU_CUDA STREQUAL "OFF" AND EXISTS ${PROJECT_SOURCE_DIR}/csrc/cuda/CMakeLists.txt)
    add_subdirectory(csrc/cuda)
  endif()
endif()
