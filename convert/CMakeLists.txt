kconv_layer(convert PUBLIC kconv_formats PRIVATE TBB::tbb Threads::Threads)
