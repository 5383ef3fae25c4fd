kconv_layer(runtime PUBLIC kconv_convert
  PRIVATE kconv_highway PkgConfig::httplib PkgConfig::pcre2 PkgConfig::utf8proc)
kconv_mark_hot(cpu/float_products.cc)
