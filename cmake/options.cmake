set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# Neither an object nor its key in the cache has the checkout's path, so that clones share objects.
find_program(KCONV_CCACHE ccache)
if(KCONV_CCACHE)
  set(KCONV_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${KCONV_CCACHE})
  if(NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${KCONV_LAUNCHER})
  endif()
endif()

function(add_cxx_options)
  foreach(option ${ARGN})
    add_compile_options($<$<COMPILE_LANGUAGE:CXX>:${option}>)
  endforeach()
endfunction()

# A compiler that fuses a * b + c where it likes would make output bytes depend on the CPU.
add_cxx_options(-ffp-contract=off)
add_cxx_options(-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
add_cxx_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # False alarms inside std::string (GCC bug 105329) and the AVX-512 headers (105593).
  add_cxx_options(-Wno-restrict -Wno-maybe-uninitialized -Wno-uninitialized)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # It blames us for a call that libstdc++ 12 makes inside std::stable_sort.
  add_cxx_options(-Wno-deprecated-declarations)
endif()

# Another compiler may warn of more than those that the project is checked with.
set(is_checked OFF)
if("${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}" MATCHES "^(GNU 12|Clang 19)\\.")
  set(is_checked ON)
endif()
option(KCONV_WERROR "Treat warnings as errors" ${is_checked})
if(KCONV_WERROR)
  add_cxx_options(-Werror)
endif()
if(KCONV_SANITIZE)
  add_cxx_options(-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all
    -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

# A kernel is several times slower under the sanitizers unless its vectors stay in registers, which
# needs the optimizer, and no watch on the scopes of its locals. Bounds are still checked.
# The encoders are left out, since they would take longer to compile than this saves.
function(kconv_mark_hot)
  if(KCONV_SANITIZE)
    set_source_files_properties(${ARGN} PROPERTIES
      COMPILE_OPTIONS "-O2;-fno-sanitize-address-use-after-scope")
  endif()
endfunction()

# With CMAKE_UNITY_BUILD, a folder's files are compiled as one, since most of a file's time goes to
# the standard headers. That cannot be done with a file that includes itself for each vector target.
function(kconv_group_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    file(STRINGS ${source} includes_itself REGEX "foreach_target")
    if(NOT includes_itself AND NOT folder STREQUAL kernels)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
    endif()
  endforeach()
endfunction()

# Declares the library of one layer, kconv_<layer>, from every source file in its folder.
function(kconv_layer layer)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  list(FILTER sources EXCLUDE REGEX "/cuda/[^/]*$")  # a library of its own
  add_library(kconv_${layer} STATIC ${sources})
  target_include_directories(kconv_${layer} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/kconv/internal>)
  target_compile_features(kconv_${layer} PUBLIC cxx_std_20)
  target_link_libraries(kconv_${layer} ${ARGN})
  kconv_group_by_folder(kconv_${layer})
endfunction()
