file(GLOB terminal_sources CONFIGURE_DEPENDS terminal/*.cc)
add_library(kconv_terminal STATIC ${terminal_sources})
target_link_libraries(kconv_terminal PUBLIC kconv_convert PRIVATE CLI11::CLI11)
target_compile_definitions(kconv_terminal PRIVATE KCONV_VERSION="${PROJECT_VERSION}")

function(kconv_program name layer)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cc)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE kconv_terminal ${layer})
endfunction()

kconv_program(kconv kconv_verify)
kconv_program(krun kconv_runtime)
