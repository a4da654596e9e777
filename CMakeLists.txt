cmake_minimum_required(VERSION 3.18)
project(tsllm LANGUAGES NONE)

include(CheckCXXCompilerFlag)
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "tsllm needs a C++17 compiler. Install one with:\n"
                      "  sudo apt-get install g++    (Debian, Ubuntu)\n"
                      "  sudo dnf install gcc-c++    (Fedora, RHEL)")
endif()
enable_language(CXX)

option(TSLLM_CHECKS "Build the kernels' test program instead of the library" OFF)
option(TSLLM_SIMDE "Emulate AVX-512 with SIMDe, for tests" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# The kernels fuse where they say so and nowhere else, or results would depend on a tile's shape.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)
if(TSLLM_SIMDE)
  add_compile_definitions(TSLLM_SIMDE)
endif()

include_directories(csrc)
add_library(core OBJECT
  csrc/model/blocks/attention.cpp csrc/model/blocks/delta_rule.cpp csrc/model/blocks/experts.cpp
  csrc/model/blocks/filter.cpp csrc/model/blocks/layer_input.cpp csrc/model/blocks/mamba2.cpp csrc/model/blocks/mlp.cpp
  csrc/model/blocks/router.cpp csrc/model/blocks/short_conv.cpp csrc/model/blocks/streams.cpp csrc/model/kv_cache.cpp
  csrc/model/blocks/latent_attention.cpp csrc/weights/head_products.cpp
  csrc/model/model.cpp csrc/model/single_ops.cpp csrc/model/step.cpp csrc/runtime/dispatch.cpp csrc/runtime/pool.cpp
  csrc/runtime/self_check.cpp csrc/sampling/sampler.cpp csrc/weights/adapters.cpp csrc/weights/matrix.cpp
  csrc/weights/packed_weights.cpp csrc/weights/products.cpp
  csrc/model/blocks/hyper_connections.cpp csrc/model/blocks/indexer.cpp csrc/model/blocks/ngram_embedding.cpp
  csrc/model/sparse_attention.cpp
  csrc/runtime/placement.cpp csrc/runtime/system.cpp csrc/runtime/topology.cpp)
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 11)  # most of its time is headers
set(parts core)

macro(add_kernels isa header)
  add_library(${isa} OBJECT csrc/kernels/kernels.cpp)
  target_compile_definitions(${isa} PRIVATE TSLLM_ISA_HEADER="isa/${header}" TSLLM_KERNELS=kernels_${isa})
  target_compile_options(${isa} PRIVATE ${ARGN})
  list(APPEND parts ${isa})
endmacro()

add_kernels(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_kernels(avx2 avx2.h ${avx2_flags})
  check_cxx_compiler_flag(-mavxvnni has_avx_vnni)
  if(has_avx_vnni)
    add_kernels(avx_vnni avx2.h ${avx2_flags} $<$<NOT:$<BOOL:${TSLLM_SIMDE}>>:-mavxvnni> -DTSLLM_VNNI)
    target_compile_definitions(core PRIVATE TSLLM_HAS_AVX_VNNI)
  endif()
  set(avx512_flags ${avx2_flags})
  if(NOT TSLLM_SIMDE)
    # GCC 12 warns about the undefined vectors inside its own intrinsics.
    list(APPEND avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl
         -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    check_cxx_compiler_flag(-mavx512bf16 has_bf16)
    check_cxx_compiler_flag(-mamx-int8 has_amx)
    set(vnni_flags -mavx512vnni $<$<BOOL:${has_bf16}>:-mavx512bf16>)
  endif()
  add_kernels(avx512 avx512.h ${avx512_flags})
  list(APPEND avx512_flags ${vnni_flags} -DTSLLM_VNNI)
  add_kernels(avx512_vnni avx512.h ${avx512_flags})
  if(has_amx)
    add_kernels(amx avx512.h ${avx512_flags} -mamx-tile -mamx-int8 -mamx-bf16)
    target_compile_definitions(amx PRIVATE TSLLM_AMX="amx" TSLLM_TILES_HEADER="isa/amx_tiles.h")
    target_compile_definitions(core PRIVATE TSLLM_HAS_AMX)
  endif()
  if(TSLLM_CHECKS)
    add_kernels(amx_model avx512.h ${avx512_flags} -I${PROJECT_SOURCE_DIR}/tests/native)
    target_compile_definitions(amx_model PRIVATE TSLLM_AMX="amx_model" TSLLM_TILES_HEADER="amx_model.h")
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon.h -march=armv8.2-a+dotprod)
  check_cxx_compiler_flag(-march=armv8.2-a+dotprod+i8mm has_i8mm)
  if(has_i8mm AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    add_kernels(neon_i8mm neon.h -march=armv8.2-a+dotprod+i8mm -DTSLLM_I8MM)
    target_compile_definitions(core PRIVATE TSLLM_HAS_I8MM)
  endif()
endif()

if(TSLLM_CHECKS)
  add_executable(check_kernels tests/native/check_kernels.cpp)
  target_link_libraries(check_kernels PRIVATE ${parts} Threads::Threads)
else()
  add_library(tsllm MODULE csrc/api.cpp)
  target_link_libraries(tsllm PRIVATE ${parts} Threads::Threads)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # The library travels in archives, to hosts whose C++ runtime may be older.
    target_link_options(tsllm PRIVATE -static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL)
  endif()
  install(TARGETS tsllm LIBRARY DESTINATION tsllm/native)
endif()
