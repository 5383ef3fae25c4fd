kconv_layer(runtime PUBLIC kconv_convert
  PRIVATE kconv_highway PkgConfig::httplib PkgConfig::pcre2 PkgConfig::utf8proc)
kconv_mark_hot(cpu/float_products.cc)

# Only this file has the target AVX3_DL. Unless Highway's choice of target is inlined into it, the
# linker may give that choice to files that lack the target, which then call a null pointer.
set_property(SOURCE cpu/block_products.cc APPEND PROPERTY COMPILE_OPTIONS
  $<$<NOT:$<CONFIG:Release,RelWithDebInfo,MinSizeRel>>:-O1>)
