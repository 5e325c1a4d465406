# Builds the same bindings and the unmodified CUDA sources against the emulator.
list(TRANSFORM kernel_sources PREPEND csrc/cuda/)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
set(emulator_sources dlpack.cpp driver.cpp fences.cpp fiber.cpp grid.cpp)
list(TRANSFORM emulator_sources PREPEND tests/simt/)
# They switch threads at every shuffle, and would take half of the time. The kernels stay checked.
set_source_files_properties(tests/simt/fences.cpp tests/simt/fiber.cpp tests/simt/grid.cpp
  PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
target_sources(_native PRIVATE csrc/bindings/device.cpp ${kernel_sources} ${emulator_sources})
target_include_directories(_native PRIVATE tests/simt/include)
target_compile_definitions(_native PRIVATE PYMONITOR_CUDA_ARCHITECTURES="emulation")
target_link_options(_native PRIVATE LINKER:--wrap=PyCapsule_GetPointer)
