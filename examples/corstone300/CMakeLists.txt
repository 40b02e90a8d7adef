# docs/deployment.md has the commands.
cmake_minimum_required(VERSION 3.16)
set(CMAKE_TOOLCHAIN_FILE "${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake" CACHE FILEPATH "")
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(shapes C)

set(MODEL_DIR "" CACHE PATH "The output directory of tvm-npu compile")
set(DRIVER_DIR "" CACHE PATH "A checkout of Arm's Ethos-U core driver")
set(MODEL_NAME default CACHE STRING "The --name of the model, or conformance")
set(MAIN main.c CACHE STRING "The source file that defines main()")
if(NOT MODEL_DIR OR NOT DRIVER_DIR)
  message(FATAL_ERROR "Give -DMODEL_DIR=<the output of tvm-npu compile> and -DDRIVER_DIR=<Arm's core driver>.")
endif()
add_subdirectory("${DRIVER_DIR}" driver)
add_subdirectory("${MODEL_DIR}" model)

add_executable(shapes.elf "${MAIN}" startup.c)
target_link_libraries(shapes.elf PRIVATE tvmgen_${MODEL_NAME} m)
target_link_options(shapes.elf PRIVATE
  -nostartfiles --specs=rdimon.specs -Wl,--gc-sections -T "${CMAKE_CURRENT_LIST_DIR}/corstone300.ld")
