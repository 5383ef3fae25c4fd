kconv_layer(convert PUBLIC kconv_formats PRIVATE PkgConfig::pcre2 TBB::tbb Threads::Threads)
