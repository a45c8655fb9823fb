# Builds the CPU kernels. Without a compiler the install goes on, and the engine uses torch operations.
cmake_minimum_required(VERSION 3.18)
project(saltgate LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler was found, so the CPU kernels are not built.")
  return()
endif()
enable_language(CXX)

find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The CPU kernels need GCC or Clang and Python's headers, so they are not built.")
  return()
endif()
find_package(Threads REQUIRED)

# pip builds in new folders each time. Through these links the sources keep their paths, so that ccache,
# where it is installed, compiles them only once.
find_package(nanobind CONFIG REQUIRED)
set(NATIVE ${CMAKE_BINARY_DIR}/native)
file(CREATE_LINK ${CMAKE_SOURCE_DIR}/engine/kernels/cpu/native ${NATIVE} SYMBOLIC)
file(CREATE_LINK ${NB_DIR} ${CMAKE_BINARY_DIR}/nanobind SYMBOLIC)
set(NB_DIR ${CMAKE_BINARY_DIR}/nanobind)
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${CMAKE_BINARY_DIR} ${CCACHE})
endif()

set(CMAKE_CXX_STANDARD 17)
nanobind_add_module(_native NOMINSIZE ${NATIVE}/module.cpp ${NATIVE}/kernels.cpp ${NATIVE}/operands.cpp
                    ${NATIVE}/attention.cpp ${NATIVE}/encoder.cpp ${NATIVE}/experts.cpp ${NATIVE}/recurrent.cpp
                    ${NATIVE}/thread_pool.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# One source, compiled once for each instruction set. The module picks among them at run time.
function(add_instruction_set name)
  add_library(${name} OBJECT ${NATIVE}/instruction_set.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE -O3 -Wall -Wextra -fno-math-errno -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${AVX2_FLAGS})
  add_instruction_set(avx512_vnni ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  target_compile_definitions(_native PRIVATE HAS_X86_KERNELS)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_instruction_set(arm_dotprod -march=armv8.2-a+dotprod)
  target_compile_definitions(_native PRIVATE HAS_ARM_KERNELS)
endif()

install(TARGETS _native LIBRARY DESTINATION saltgate/engine/kernels/cpu)
