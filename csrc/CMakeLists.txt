# One plugin for one target. The environment says which: see docs/shipping/building.md.
cmake_minimum_required(VERSION 3.28)
project(kernelgate_plugin LANGUAGES CXX)

set(target "$ENV{KERNELGATE_TARGET}")
set(architectures "$ENV{CUDAARCHS}")
set(dsl_architecture "$ENV{CUTE_DSL_ARCH}")
if(NOT target)
  message(FATAL_ERROR "KERNELGATE_TARGET is not set. Build with `kernelgate build TARGET`.")
endif()
set(package "kernelgate_${target}")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
if(architectures)
  enable_language(CUDA)
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI binding.cpp)
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
string(REPLACE ";" " " architecture_list "${architectures}")
target_compile_definitions(_native PRIVATE KERNELGATE_ARCHITECTURES="${architecture_list}")
target_include_directories(_native PRIVATE .)
# Contraction would let the compiler round the two FP8 routes differently.
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -ffp-contract=off>)
target_link_options(_native PRIVATE -s -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL)
install(TARGETS _native DESTINATION ${package})
if(SKBUILD)
  install(FILES ../LICENSE DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
endif()

if(architectures)
  find_package(CUDAToolkit REQUIRED)
  target_sources(_native PRIVATE fp8/launch.cu fp4/launch.cu experts/launch.cu experts/top_k.cu bf16/launch.cpp)
  target_compile_definitions(_native PRIVATE KERNELGATE_CUDA)
  target_link_libraries(_native PRIVATE CUDA::cudart_static)
  if(NOT architectures MATCHES "(^|;)[0-8][0-9]([^0-9]|$)")  # none is older than sm_90
    target_sources(_native PRIVATE experts/persistent/launch.cu fp4/strips/launch.cu)
    target_compile_definitions(_native PRIVATE KERNELGATE_PERSISTENT)
  endif()
  if(architectures MATCHES "^90a?-real$")
    # wgmma exists in sm_90a alone. A wheel for any other set of chips gets the tiled kernel in its place.
    set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_sources(_native PRIVATE fp8/launch_sm90.cu)
    target_compile_definitions(_native PRIVATE KERNELGATE_WGMMA)
  endif()
else()
  find_package(Threads REQUIRED)
  target_sources(_native PRIVATE fp8/cpu/run.cpp fp8/cpu/portable.cpp)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    target_sources(_native PRIVATE fp8/cpu/avx2.cpp fp8/cpu/avx512.cpp fp8/cpu/avx512_bf16.cpp)
  endif()
  target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endif()

if(dsl_architecture)
  set(cubins "${CMAKE_CURRENT_BINARY_DIR}/cubins")
  add_custom_command(
    OUTPUT ${cubins}/bf16.json
    COMMAND Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/bf16/compile.py ${cubins}
    DEPENDS bf16/compile.py bf16/gemm_sm90_sm100.py
  )
  add_custom_target(bf16_cubins ALL DEPENDS ${cubins}/bf16.json)
  install(DIRECTORY ${cubins}/ DESTINATION ${package})
endif()
