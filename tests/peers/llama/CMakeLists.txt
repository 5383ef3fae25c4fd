# Builds the llama.cpp in LLAMA_SOURCE for this CPU, with its own release flags.
cmake_minimum_required(VERSION 3.25)
project(peers LANGUAGES C CXX)

set(BUILD_SHARED_LIBS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
foreach(option LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_EXAMPLES)
  set(${option} ON CACHE BOOL "")
endforeach()
foreach(option GGML_CCACHE LLAMA_ALL_WARNINGS LLAMA_OPENSSL)
  set(${option} OFF CACHE BOOL "")
endforeach()
add_subdirectory(${LLAMA_SOURCE} llama.cpp EXCLUDE_FROM_ALL)

# Its own build leaves the encoders at the baseline instruction set, which would flatter ours.
target_compile_options(ggml-base PRIVATE -march=native)

# These parse arguments, templates and HTTP, and print. No benchmark spends its time in them, and
# optimizing them would double the time of the build.
foreach(target llama-common cpp-httplib llama-completion-impl llama-debug llama-tokenize)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
target_precompile_headers(llama-common PRIVATE
  <algorithm> <filesystem> <fstream> <functional> <map> <regex> <set> <sstream> <unordered_map>)

target_sources(llama-common PRIVATE flush_log.cc)

add_custom_target(programs ALL)
foreach(name bench completion debug gguf-split imatrix perplexity quantize tokenize)
  add_dependencies(programs llama-${name})
endforeach()
