# Two components, each of which is a Debian package: the programs, and the libraries.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME programs)

install(TARGETS kconv krun)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md LICENSE TYPE DOC)
install(FILES LICENSE TYPE DOC RENAME copyright)
install(DIRECTORY docs TYPE DOC)

# Installs what a program prints for --describe. A cross build needs an emulator to run it.
function(kconv_install_description program format destination name)
  set(file ${PROJECT_BINARY_DIR}/share/${name})
  add_custom_command(OUTPUT ${file} DEPENDS ${program}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${PROJECT_BINARY_DIR}/share
    COMMAND ${program} --describe ${format} > ${file})
  target_sources(descriptions PRIVATE ${file})
  install(FILES ${file} DESTINATION ${destination})
endfunction()

set(KCONV_ZSH_DIR ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions CACHE STRING "For zsh's completions")
if(NOT CMAKE_CROSSCOMPILING OR CMAKE_CROSSCOMPILING_EMULATOR)
  add_custom_target(descriptions ALL)
  foreach(name kconv krun)
    kconv_install_description(${name} man ${CMAKE_INSTALL_MANDIR}/man1 ${name}.1)
    kconv_install_description(${name} bash ${CMAKE_INSTALL_DATADIR}/bash-completion/completions ${name})
    kconv_install_description(${name} zsh ${KCONV_ZSH_DIR} _${name})
    kconv_install_description(${name} fish ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d ${name}.fish)
  endforeach()
endif()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME libraries)

set(layers quant formats convert verify runtime)
foreach(name ${layers} highway reader)
  set_target_properties(kconv_${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS kconv_${name} EXPORT kconv-targets)
endforeach()
install(DIRECTORY api/kconv TYPE INCLUDE)
install(DIRECTORY ${layers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kconv/internal
  FILES_MATCHING PATTERN *.h PATTERN *-inl.h EXCLUDE PATTERN cuda EXCLUDE)
install(DIRECTORY examples TYPE DOC)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(kconv-config-version.cmake COMPATIBILITY AnyNewerVersion)
set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kconv)
install(EXPORT kconv-targets NAMESPACE kconv:: DESTINATION ${config_folder})
install(FILES cmake/kconv-config.cmake cmake/dependencies.cmake
  ${PROJECT_BINARY_DIR}/kconv-config-version.cmake DESTINATION ${config_folder})

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The kconv project" CACHE STRING "The packages' Maintainer field")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_NAME kconv)
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PROGRAMS_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PROGRAMS_DESCRIPTION "kconv converts model checkpoints of any size, and krun runs the results.")
set(CPACK_DEBIAN_LIBRARIES_PACKAGE_NAME libkconv-dev)
set(CPACK_DEBIAN_LIBRARIES_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_LIBRARIES_DESCRIPTION "Static libraries and headers, for find_package(kconv).")
string(JOIN ", " CPACK_DEBIAN_LIBRARIES_PACKAGE_DEPENDS pkg-config libcpp-httplib-dev libfmt-dev
  libhwy-dev libicu-dev libisal-dev libpcre2-dev libsimdjson-dev libssl-dev libtbb-dev
  libutf8proc-dev libxxhash-dev libyaml-dev)
include(CPack)
