include(${CMAKE_CURRENT_LIST_DIR}/dependencies.cmake)
kconv_find_dependencies(QUIET)

set(kconv_missing "")
foreach(kconv_needed Threads fmt OpenSSL simdjson TBB httplib hwy icu isal pcre2 utf8proc xxhash
    yaml)
  if(NOT ${kconv_needed}_FOUND)
    string(APPEND kconv_missing " ${kconv_needed}")
  endif()
endforeach()
if(kconv_missing)
  set(kconv_FOUND FALSE)
  set(kconv_NOT_FOUND_MESSAGE "install pkg-config and the development files of:${kconv_missing}")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/kconv-targets.cmake)
