# Builds the CPU kernels. Without a compiler the install goes on, and the engine uses torch operations.
cmake_minimum_required(VERSION 3.18)
project(saltgate LANGUAGES NONE)

include(CheckCXXSourceCompiles)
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
                    ${NATIVE}/routing.cpp ${NATIVE}/thread_pool.cpp ${NATIVE}/processor.cpp ${NATIVE}/self_check.cpp
                    ${NATIVE}/head_products.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# The module picks among the instruction sets at run time. A set is the whole of instruction_set.cpp, or with
# a BASE, what extension.cpp changes in that set. It is left out if the compiler does not know its FLAGS, or
# the assembler its PROBE.
function(add_instruction_set name)
  cmake_parse_arguments(SET "" "BASE;PROBE" "FLAGS;DEFINES" ${ARGN})
  list(JOIN SET_FLAGS " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("int main() { asm(\"${SET_PROBE}\"); }" CAN_BUILD_${name})
  if(NOT CAN_BUILD_${name} OR (SET_BASE AND NOT TARGET ${SET_BASE}))
    message(WARNING "The compiler is too old for the ${name} kernels, so they are not built.")
    return()
  endif()
  if(SET_BASE)
    add_library(${name} OBJECT ${NATIVE}/extension.cpp)
    target_compile_definitions(${name} PRIVATE BASE_SET=${SET_BASE})
  else()
    add_library(${name} OBJECT ${NATIVE}/instruction_set.cpp)
  endif()
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name} ${SET_DEFINES})
  target_compile_options(${name} PRIVATE -O3 -Wall -Wextra -fno-math-errno -ffp-contract=fast ${SET_FLAGS})
  target_link_libraries(_native PRIVATE ${name})
  set_property(SOURCE ${NATIVE}/processor.cpp APPEND PROPERTY COMPILE_DEFINITIONS BUILT_${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_instruction_set(avx2 FLAGS ${AVX2})
  add_instruction_set(avx512_vnni FLAGS ${AVX512})
  add_instruction_set(avx512_bf16 BASE avx512_vnni FLAGS ${AVX512} -mavx512bf16 DEFINES HAS_BFLOAT16_DOT
                      PROBE "vdpbf16ps %zmm0, %zmm1, %zmm2")
  add_instruction_set(amx BASE avx512_vnni FLAGS ${AVX512} -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16
                      DEFINES HAS_BFLOAT16_DOT HAS_AMX PROBE "tilerelease")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64" AND CMAKE_SYSTEM_NAME MATCHES "Linux|Darwin")
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(ARM -fno-schedule-insns)  # which would move loads so early that the sums are spilled
  endif()
  add_instruction_set(arm_dotprod FLAGS ${ARM} -march=armv8.2-a+dotprod)
  add_instruction_set(arm_i8mm BASE arm_dotprod FLAGS ${ARM} -march=armv8.2-a+dotprod+i8mm+bf16
                      DEFINES HAS_BFLOAT16_DOT HAS_I8MM PROBE "smmla v0.4s, v1.16b, v2.16b")
endif()

install(TARGETS _native LIBRARY DESTINATION saltgate/engine/kernels/cpu)
