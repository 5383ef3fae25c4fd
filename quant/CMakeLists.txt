kconv_layer(quant PUBLIC fmt::fmt PRIVATE kconv_highway)
# The bit packers are short fixed loops that rely on the vectorizer.
target_compile_options(kconv_quant PRIVATE $<$<CONFIG:Release>:-O3>)
kconv_mark_hot(compensation.cc)
