# Sets KCONV_HAS_CUDA, and prepares the language if it is on.
set(KCONV_HAS_CUDA OFF)
if(NOT KCONV_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.0 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "No CUDA toolkit of version 12 or later: krun will use only the CPU")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(architectures 80-real 89-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 120-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()

# A toolkit that refuses the host's compiler must not stop the rest of the build.
if(NOT DEFINED KCONV_NVCC_FAILS)
  file(WRITE ${PROJECT_BINARY_DIR}/empty.cu "#include <span>\n")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -c empty.cu
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE status ERROR_VARIABLE complaint)
  if(status)
    message(WARNING "nvcc does not work, so krun will use only the CPU:\n${complaint}")
    return()
  endif()
  set(KCONV_NVCC_FAILS OFF CACHE INTERNAL "")
endif()

enable_language(CUDA)
set(KCONV_HAS_CUDA ON)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
if(KCONV_CCACHE AND NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${KCONV_LAUNCHER})
endif()
# CMake knows nvcc's C++20 only from version 3.25.2, and would otherwise ask for C++17 as well.
set(CMAKE_CUDA_STANDARD_DEFAULT "")
string(APPEND CMAKE_CUDA_FLAGS
  " -std=c++20 --extended-lambda --expt-relaxed-constexpr -Xptxas -warn-spills"
  " -Xfatbin -compress-all")
if(KCONV_WERROR)
  string(APPEND CMAKE_CUDA_FLAGS " --Werror all-warnings -Xptxas --warning-as-error")
endif()
