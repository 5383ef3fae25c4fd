cmake_minimum_required(VERSION 3.25)
project(kconv VERSION 0.2.0 DESCRIPTION "Model checkpoint converter and runtime" LANGUAGES CXX)

option(KCONV_TESTS "Build the tests and benchmarks" ON)
option(KCONV_CUDA "Build the GPU backend if there is a CUDA toolkit" ON)
option(KCONV_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(KCONV_FUZZ "Build only the fuzzers, with Clang; see tests/fuzz/run" OFF)

include(GNUInstallDirs)
include(cmake/options.cmake)
include(cmake/dependencies.cmake)
kconv_find_dependencies(REQUIRED)
include(cmake/highway.cmake)

if(KCONV_FUZZ)
  add_subdirectory(tests/fuzz)
  return()
endif()

include(cmake/cuda.cmake)

# Lowest layer first. Each links only to those before it.
foreach(layer quant formats convert verify runtime runtime/cuda api tools)
  add_subdirectory(${layer})
endforeach()

if(KCONV_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/install.cmake)
