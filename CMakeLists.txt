# pip runs this through scikit-build-core. Run by hand, it leaves the extension in the source tree:
#   cmake -S . -B build/in-place -G Ninja -DPython_EXECUTABLE=$(which python)
#   cmake --build build/in-place
cmake_minimum_required(VERSION 3.18...3.31)
project(vllm_hybrid_moe LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  message(FATAL_ERROR "vllm-hybrid-moe needs a C++20 compiler, and none was found. "
                      "Install g++ 11 or newer (`apt install g++`), or name one in CXX.")
endif()
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
enable_language(CXX)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "vllm-hybrid-moe needs the headers of Python 3.11 or newer, and none were "
                      "found. Install them (`apt install python3-dev`).")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpu_ext/*.cpp)
file(GLOB bindings CONFIGURE_DEPENDS cpu_ext/python/*.cpp)
list(REMOVE_ITEM sources ${bindings})

# A target of its own, so that no flag of nanobind's changes the kernels' speed or their results.
add_library(kernels OBJECT ${sources})
target_include_directories(kernels PUBLIC cpu_ext)
target_compile_options(kernels PUBLIC -pthread -fno-math-errno -Wall -Wextra -Wno-psabi)
target_link_options(kernels PUBLIC -pthread)
set_source_files_properties(cpu_ext/rounding.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

# Not for size, since the linker may take the bindings' copy of an inline function for all.
nanobind_add_module(cpu_ext NOMINSIZE NOSTRIP NB_DOMAIN vllm_hybrid_moe ${bindings})
target_link_libraries(cpu_ext PRIVATE kernels)

if(SKBUILD)
  install(TARGETS cpu_ext DESTINATION vllm_hybrid_moe/native)
else()
  set_target_properties(cpu_ext PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/vllm_hybrid_moe/native)
endif()
