# Converting between Unicode's own encodings needs none of ICU's 30 MB of tables. So where ICU has a
# static library, the programs take that, with an empty package of data. The installed libraries
# leave ICU to the program that uses them.
add_library(kconv_icu INTERFACE)
find_library(KCONV_ICU_ARCHIVE libicuuc.a HINTS ${icu_LIBDIR} NO_DEFAULT_PATH)
if(KCONV_ICU_ARCHIVE)
  add_library(kconv_icu_data STATIC ${CMAKE_CURRENT_LIST_DIR}/empty_icu_data.cc)
  target_include_directories(kconv_icu_data PUBLIC ${icu_INCLUDE_DIRS})
  target_link_libraries(kconv_icu INTERFACE ${KCONV_ICU_ARCHIVE} kconv_icu_data ${CMAKE_DL_LIBS})
else()
  target_link_libraries(kconv_icu INTERFACE PkgConfig::icu)
endif()
