find_package(benchmark REQUIRED)
find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS support/*.cc */*_test.cc)
add_executable(kconv_tests ${sources})
target_link_libraries(kconv_tests PRIVATE
  kconv_verify kconv_runtime kconv_terminal kconv_highway GTest::gmock_main OpenSSL::Crypto
  PkgConfig::httplib)
target_compile_definitions(kconv_tests PRIVATE KCONV_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
# Optimizing the tests themselves takes longer than running them.
target_compile_options(kconv_tests PRIVATE -O0)
kconv_group_by_folder(kconv_tests)
add_dependencies(kconv_tests kconv krun)
include(GoogleTest)
gtest_discover_tests(kconv_tests DISCOVERY_MODE PRE_TEST)

if(NOT KCONV_SANITIZE)
  add_executable(encoder_race bench/encoder_race.cc)
  target_link_libraries(encoder_race PRIVATE kconv_formats ${CMAKE_DL_LIBS})
  add_executable(kernel_bench bench/kernel_bench.cc)
  target_link_libraries(kernel_bench PRIVATE kconv_quant benchmark::benchmark)
endif()
