# The CUDA backend's own sources, built for the CPU against the headers in include/.
get_property(host_sources GLOBAL PROPERTY KCONV_CUDA_HOST_SOURCES)
get_property(kernel_sources GLOBAL PROPERTY KCONV_CUDA_KERNEL_SOURCES)
set(kernels "")
foreach(source ${kernel_sources})
  string(APPEND kernels "#include \"${source}\"\n")
endforeach()
file(CONFIGURE OUTPUT kernels/all.cc CONTENT "${kernels}")

add_library(cuda_stand_in STATIC ${host_sources} ${CMAKE_CURRENT_BINARY_DIR}/kernels/all.cc
  ${CMAKE_CURRENT_SOURCE_DIR}/cublas.cc ${CMAKE_CURRENT_SOURCE_DIR}/streams.cc
  ${CMAKE_CURRENT_SOURCE_DIR}/threads.cc)
target_include_directories(cuda_stand_in PUBLIC include)
target_link_libraries(cuda_stand_in PUBLIC kconv_runtime PRIVATE Boost::context ${CMAKE_DL_LIBS})
target_compile_definitions(cuda_stand_in PRIVATE KCONV_CUDA_LIBRARIES="")
target_compile_options(cuda_stand_in PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)
# The backend finds cuBLAS by name.
target_link_options(cuda_stand_in INTERFACE
  LINKER:--undefined=cublasCreate_v2 LINKER:--export-dynamic-symbol=cublas*)
kconv_group_by_folder(cuda_stand_in)
kconv_mark_hot(${CMAKE_CURRENT_BINARY_DIR}/kernels/all.cc threads.cc)
