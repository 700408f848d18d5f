# Builds bigru_rt._cuda. BIGRU_CUDA is ON or AUTO here; under AUTO a missing or unusable nvcc skips it.
include(CheckLanguage)

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(BIGRU_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(BIGRU_NVCC)
    set(ENV{CUDACXX} ${BIGRU_NVCC})
  endif()
endif()
# check_language builds a test program, so it also turns down an nvcc that rejects the host compiler.
check_language(CUDA)

set(obstacle "")
if(NOT CMAKE_CUDA_COMPILER)
  set(obstacle "no working nvcc was found")
else()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Code also runs on later minor versions, except on Jetson's sm_87. Other GPUs compile the PTX of sm_90.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_architectures)
    foreach(architecture 87 100 120)
      if(known_architectures MATCHES "sm_${architecture}")
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
      endif()
    endforeach()
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
  if(nvcc_banner MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS 11.8)
    set(obstacle "nvcc ${CMAKE_MATCH_1} is older than 11.8")
  endif()
endif()

if(obstacle AND BIGRU_CUDA STREQUAL "AUTO")
  message(STATUS "bigru_rt: building without the CUDA extension: ${obstacle}")
  return()
elseif(obstacle)
  message(FATAL_ERROR "BIGRU_CUDA is ${BIGRU_CUDA}, but ${obstacle}. Set CUDACXX to nvcc's path.")
endif()

enable_language(CUDA)
message(STATUS "bigru_rt: building the CUDA extension for ${CMAKE_CUDA_ARCHITECTURES}")
pybind11_add_module(_cuda NO_EXTRAS module.cpp device.cu)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_RUNTIME_LIBRARY Static)
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;--threads=0>")
if(BIGRU_WERROR)
  target_compile_options(_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Werror>")
endif()
# Torch loads a CUDA runtime of its own, which may be another version.
target_link_options(_cuda PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")
install(TARGETS _cuda LIBRARY DESTINATION bigru_rt)
