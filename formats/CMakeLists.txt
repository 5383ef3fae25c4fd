kconv_layer(formats PUBLIC kconv_quant
  PRIVATE simdjson::simdjson PkgConfig::xxhash PkgConfig::isal OpenSSL::Crypto)
