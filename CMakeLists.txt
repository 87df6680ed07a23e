cmake_minimum_required(VERSION 3.20)
project(kvfold LANGUAGES CXX)

option(KVFOLD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(KVFOLD_EMULATE_AVXVNNI "Run the AVX-VNNI path on a CPU with AVX-512, to test it" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# A multiply and an add are fused only where the source says so. Left to the compiler, two tile shapes could round
# differently, and a token's logits would depend on its batch.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wno-psabi)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 reports its own AVX-512 headers
endif()
if(KVFOLD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

if(KVFOLD_EMULATE_AVXVNNI)
  add_compile_definitions(KVFOLD_EMULATE_AVXVNNI)
endif()

find_package(Threads REQUIRED)
add_library(kvfold_core STATIC csrc/checks.cpp csrc/dispatch.cpp csrc/repack.cpp csrc/thread_pool.cpp)
target_link_libraries(kvfold_core PUBLIC Threads::Threads)

function(add_isa name target)
  add_library(kernels_${name} OBJECT csrc/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE KVFOLD_ISA=${name} KVFOLD_LAYER="simd/${name}.h")
  if(target)
    target_compile_definitions(kernels_${name} PRIVATE KVFOLD_TARGET="${target}")
  endif()
  target_sources(kvfold_core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_isa(portable "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 "avx2,fma,f16c")
  add_isa(avxvnni "avx2,fma,f16c")  # its one further instruction is written in assembly
  add_isa(avx512bw "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
  add_isa(avx512 "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND APPLE)
  add_isa(neon "")  # every Apple chip has dot products
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon "arch=armv8.2-a+dotprod")
endif()

if(CMAKE_CROSSCOMPILING AND NOT SKBUILD)
  add_executable(isa_check tests/native/isa_check.cpp)
  target_include_directories(isa_check PRIVATE csrc)
  target_link_libraries(isa_check PRIVATE kvfold_core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS NOSTRIP csrc/python/module.cpp csrc/python/recording.cpp csrc/python/tensors.cpp)
target_link_libraries(_native PRIVATE kvfold_core)
install(TARGETS _native LIBRARY DESTINATION kvfold)
