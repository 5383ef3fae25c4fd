find_package(benchmark REQUIRED)

add_executable(encoder_race bench/encoder_race.cc)
target_link_libraries(encoder_race PRIVATE kconv_formats ${CMAKE_DL_LIBS})
add_executable(kernel_bench bench/kernel_bench.cc)
target_link_libraries(kernel_bench PRIVATE kconv_quant benchmark::benchmark)
