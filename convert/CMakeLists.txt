kconv_layer(convert PUBLIC kconv_formats PRIVATE PkgConfig::pcre2 TBB::tbb Threads::Threads)
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS KCONV_VERSION="${PROJECT_VERSION}")
