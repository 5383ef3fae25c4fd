include(${PROJECT_SOURCE_DIR}/cmake/icu.cmake)
kconv_layer(formats PUBLIC kconv_quant
  PRIVATE simdjson::simdjson PkgConfig::xxhash PkgConfig::isal PkgConfig::yaml OpenSSL::Crypto
  $<BUILD_INTERFACE:kconv_icu> $<INSTALL_INTERFACE:PkgConfig::icu>)
