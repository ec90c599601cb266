# Builds the runner against an ExecuTorch of your own, such as one with Vulkan or QNN. execubench's own build does not
# use this file. docs/engines.md has the commands. It has been tried against ExecuTorch's Linux wheel only, and never
# with the NDK.
cmake_minimum_required(VERSION 3.19)
project(execubench_runner CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(executorch CONFIG REQUIRED)
find_package(Threads REQUIRED)

# An installed ExecuTorch lists three libraries of the same operators, and a kernel that is registered twice aborts.
set(default_libraries ${EXECUTORCH_LIBRARIES})
if(TARGET optimized_native_cpu_ops_lib)
  list(REMOVE_ITEM default_libraries portable_ops_lib optimized_ops_lib)
endif()
set(RUNNER_LIBRARIES "${default_libraries}"
    CACHE STRING "ExecuTorch's targets to link: its runtime, extensions, kernels and backends")

file(GLOB sources CONFIGURE_DEPENDS *.cpp api/*.cpp)
add_executable(runner ${sources})
target_include_directories(runner SYSTEM PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(runner PRIVATE C10_USING_CUSTOM_GENERATED_MACROS ${EXECUTORCH_COMPILE_DEFINITIONS})
target_compile_options(runner PRIVATE -Wall -Wextra -Wshadow -Werror)
target_link_libraries(runner PRIVATE ${RUNNER_LIBRARIES} Threads::Threads ${CMAKE_DL_LIBS})
if(ANDROID)
  target_link_libraries(runner PRIVATE log)
endif()
