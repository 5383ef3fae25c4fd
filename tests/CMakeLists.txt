find_package(benchmark REQUIRED)
find_package(Boost REQUIRED COMPONENTS context)
find_package(GTest REQUIRED)
include(GoogleTest)

# Optimizing the tests themselves takes longer than running them.
function(kconv_test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC
    kconv_verify kconv_runtime kconv_reader kconv_terminal kconv_highway
    GTest::gmock_main OpenSSL::Crypto)
  target_compile_options(${name} PRIVATE -O0)
  kconv_group_by_folder(${name})
endfunction()

# The one file that differs from clone to clone.
file(CONFIGURE OUTPUT checkout/path.cc CONTENT
  "namespace kconv { const char* checkout_path() { return \"${PROJECT_SOURCE_DIR}\"; } }\n")
file(GLOB sources CONFIGURE_DEPENDS support/*.cc)
kconv_test_objects(test_support ${sources} ${CMAKE_CURRENT_BINARY_DIR}/checkout/path.cc)

# These run against the stand-in with all the others, and against a GPU in a program of their own.
file(GLOB device_sources CONFIGURE_DEPENDS cuda/*_test.cc)
kconv_test_objects(device_tests ${device_sources})

file(GLOB sources CONFIGURE_DEPENDS */*_test.cc)
list(REMOVE_ITEM sources ${device_sources})
kconv_test_objects(host_tests ${sources} ${CMAKE_CURRENT_SOURCE_DIR}/fuzz/targets.cc)
target_link_libraries(host_tests PUBLIC PkgConfig::httplib)

# For the linter to see.
add_library(fuzz_entry OBJECT EXCLUDE_FROM_ALL fuzz/entry.cc)
target_compile_definitions(fuzz_entry PRIVATE KCONV_FUZZ_TARGET="gguf")
target_link_libraries(fuzz_entry PRIVATE kconv_formats)
add_library(example OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/read_rows/read_rows.cc)
target_link_libraries(example PRIVATE kconv_reader)

add_subdirectory(stand_in)
add_executable(kconv_tests)
target_link_libraries(kconv_tests PRIVATE host_tests device_tests test_support cuda_stand_in)
add_executable(krun_stand_in)
target_link_libraries(krun_stand_in PRIVATE krun_commands cuda_stand_in)
add_dependencies(kconv_tests kconv krun krun_stand_in)
gtest_discover_tests(kconv_tests DISCOVERY_MODE PRE_TEST)

add_executable(render_templates peers/render_templates.cc)
target_link_libraries(render_templates PRIVATE kconv_formats)

if(KCONV_HAS_CUDA)
  add_executable(gpu_tests)
  target_link_libraries(gpu_tests PRIVATE device_tests test_support kconv_cuda)
  gtest_discover_tests(gpu_tests DISCOVERY_MODE PRE_TEST TEST_PREFIX OnGpu. PROPERTIES RESOURCE_LOCK gpu)
  add_executable(gpu_bench bench/gpu_bench.cc)
  target_link_libraries(gpu_bench PRIVATE kconv_cuda CUDA::cudart_static)
else()
  # For the linter to see.
  add_executable(gpu_bench EXCLUDE_FROM_ALL bench/gpu_bench.cc)
  target_link_libraries(gpu_bench PRIVATE cuda_stand_in)
endif()

if(NOT KCONV_SANITIZE)
  add_executable(encoder_race bench/encoder_race.cc)
  target_link_libraries(encoder_race PRIVATE kconv_formats ${CMAKE_DL_LIBS})
  add_executable(kernel_bench bench/kernel_bench.cc)
  target_link_libraries(kernel_bench PRIVATE kconv_quant benchmark::benchmark)
endif()
