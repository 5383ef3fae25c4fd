find_package(CLI11 2.1 REQUIRED)

file(GLOB terminal_sources CONFIGURE_DEPENDS terminal/*.cc)
add_library(kconv_terminal STATIC ${terminal_sources})
target_link_libraries(kconv_terminal PUBLIC kconv_convert PRIVATE CLI11::CLI11)
target_compile_definitions(kconv_terminal PRIVATE KCONV_VERSION="${PROJECT_VERSION}")
kconv_group_by_folder(kconv_terminal)

# Its commands are a library of objects, which tests may link with another layer.
function(kconv_program name layer)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cc)
  add_library(${name}_commands OBJECT ${sources})
  target_link_libraries(${name}_commands PUBLIC kconv_terminal)
  kconv_group_by_folder(${name}_commands)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${name}_commands ${layer})
endfunction()

kconv_program(kconv kconv_verify)
kconv_program(krun kconv_cuda)
