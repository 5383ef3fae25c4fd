# The backend, for a GPU if there is a toolkit. tests/cuda builds the same sources for the CPU.
file(GLOB host_sources CONFIGURE_DEPENDS *.cc)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cu)
list(FILTER host_sources EXCLUDE REGEX "/absent.cc$")
set_property(GLOBAL PROPERTY KCONV_CUDA_HOST_SOURCES ${host_sources})
set_property(GLOBAL PROPERTY KCONV_CUDA_KERNEL_SOURCES ${kernel_sources})

if(NOT KCONV_HAS_CUDA)
  add_library(kconv_cuda STATIC absent.cc device_choice.cc)
  target_link_libraries(kconv_cuda PUBLIC kconv_runtime)
  return()
endif()

# The static runtime opens the driver only when it is called, and cuBLAS is opened likewise.
add_library(kconv_cuda STATIC ${host_sources} ${kernel_sources})
target_link_libraries(kconv_cuda PUBLIC kconv_runtime PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
target_compile_definitions(kconv_cuda PRIVATE KCONV_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
kconv_group_by_folder(kconv_cuda)
