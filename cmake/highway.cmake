# Below AVX2, x86 has no fused multiply-add, so those targets would be no faster than the portable
# one at producing the same bytes. The kernels keep vectors in arrays, which SVE's cannot be.
set(disabled HWY_SSSE3 HWY_SSE4 HWY_SVE HWY_SVE2 HWY_SVE_256 HWY_SVE2_128)
if(hwy_VERSION VERSION_GREATER_EQUAL 1.0.4)
  list(APPEND disabled HWY_SSE2)
endif()

add_library(kconv_highway INTERFACE)

# GCC cannot make a std::array of NEON vectors whose target has more features than the whole file.
# No kernel needs them, but before 1.0.4 the only NEON target has AES.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  if(hwy_VERSION VERSION_LESS 1.0.4)
    target_compile_options(kconv_highway INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-march=armv8-a+crypto>)
  elseif(hwy_VERSION VERSION_LESS 1.2.0)
    list(APPEND disabled HWY_NEON)
  else()
    list(APPEND disabled HWY_NEON HWY_NEON_BF16)
  endif()
endif()

list(JOIN disabled | disabled)
target_link_libraries(kconv_highway INTERFACE PkgConfig::hwy)
target_compile_definitions(kconv_highway INTERFACE "HWY_DISABLED_TARGETS=(${disabled})")
