# Only tests/fuzz/run comes here. The ordinary tests replay the corpus without libFuzzer.
add_compile_options(-fsanitize=fuzzer-no-link -Wno-deprecated-declarations)
# The readers call no vector kernel, so one target is enough.
add_compile_definitions(HWY_COMPILE_ONLY_SCALAR)
add_subdirectory(${PROJECT_SOURCE_DIR}/quant quant)
add_subdirectory(${PROJECT_SOURCE_DIR}/formats formats)

add_library(fuzz_targets OBJECT targets.cc)
target_link_libraries(fuzz_targets PUBLIC kconv_formats)

foreach(name safetensors gguf manifest imatrix vocabulary template)
  add_executable(fuzz_${name} entry.cc)
  target_compile_definitions(fuzz_${name} PRIVATE KCONV_FUZZ_TARGET="${name}")
  target_link_libraries(fuzz_${name} PRIVATE fuzz_targets)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
