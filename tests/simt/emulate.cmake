# Builds the same bindings and the unmodified CUDA sources against the emulator.
list(TRANSFORM kernel_sources PREPEND csrc/cuda/)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
target_sources(_native PRIVATE csrc/bindings/device.cpp ${kernel_sources}
  tests/simt/driver.cpp tests/simt/fiber.cpp tests/simt/grid.cpp)
target_include_directories(_native PRIVATE tests/simt/include)
target_compile_definitions(_native PRIVATE
  PYMONITOR_KERNEL_DEVICE=kDLCPU PYMONITOR_CUDA_ARCHITECTURES="emulation")
