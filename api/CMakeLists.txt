add_library(kconv_reader STATIC model_reader.cc)
target_include_directories(kconv_reader PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(kconv_reader INTERFACE cxx_std_17)
target_link_libraries(kconv_reader PRIVATE kconv_convert)
