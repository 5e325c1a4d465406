# Adds the CUDA kernels to _native with the nvcc that find_nvcc.py chooses. It sets `cuda_problem`
# if there is none, or if its code may not run here. PYMONITOR_CUDA=0 or 1 in the environment forces
# the choice.

set(choice "$ENV{PYMONITOR_CUDA}")
if(NOT choice MATCHES "^[01]?$")
  message(FATAL_ERROR "PYMONITOR_CUDA must be 0 or 1, not '${choice}'.")
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -B "${CMAKE_CURRENT_LIST_DIR}/find_nvcc.py" compiler
    "-DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER}" "-DCMAKE_CUDA_FLAGS=${CMAKE_CUDA_FLAGS}"
    "-DCMAKE_CUDA_HOST_COMPILER=${CMAKE_CUDA_HOST_COMPILER}"
  OUTPUT_VARIABLE answer COMMAND_ERROR_IS_FATAL ANY)
string(JSON nvcc GET "${answer}" nvcc)
string(JSON cuda_problem GET "${answer}" problem)
string(REPLACE "{build again}" "build again" problem "${cuda_problem}")
if(NOT nvcc AND choice STREQUAL "1")
  message(FATAL_ERROR "PYMONITOR_CUDA=1, but ${problem}.")
elseif(NOT nvcc)
  message(STATUS "Building without the CUDA kernels: ${problem}.")
  return()
elseif(problem)
  # Built all the same: it may be for another machine, and at run time there is a fallback.
  message(WARNING "pymonitor's kernels may not run on this machine: ${problem}.")
endif()

foreach(name IN ITEMS host library_options supported cards)
  string(JSON ${name} GET "${answer}" ${name})
endforeach()
include("${CMAKE_CURRENT_LIST_DIR}/architectures.cmake")
choose_architectures("${supported}" "${cards}" "$ENV{TORCH_CUDA_ARCH_LIST}" architectures)
code_options("${architectures}" code)

set(CMAKE_CUDA_COMPILER "${nvcc}")
if(host)
  set(CMAKE_CUDA_HOST_COMPILER "${host}")
endif()
set(CMAKE_CUDA_FLAGS_INIT "${library_options}")
set(CMAKE_CUDA_ARCHITECTURES OFF)  # or CMake's own trial programs would be built for each
enable_language(CUDA)

list(TRANSFORM kernel_sources PREPEND csrc/cuda/)
list(JOIN architectures " " described)
string(REGEX REPLACE "([0-9a-z]+)-real" "sm_\\1" described "${described}")
string(REGEX REPLACE "([0-9a-z]+)-virtual" "compute_\\1" described "${described}")
target_sources(_native PRIVATE csrc/bindings/device.cpp ${kernel_sources})
target_compile_definitions(_native PRIVATE PYMONITOR_CUDA_ARCHITECTURES="${described}")
# The static runtime loads the driver on first use, so the module imports where there is none.
# It is linked by its path. CMake's own way also searches the folders of nvcc's host compiler, whose
# C and C++ libraries may not be those of the compiler that links.
find_library(cuda_runtime cudart_static REQUIRED NO_CACHE NO_DEFAULT_PATH
  PATHS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES "")
target_link_libraries(_native PRIVATE "${cuda_runtime}" rt Threads::Threads ${CMAKE_DL_LIBS})
# No fast-math: it would flush tiny gradients to zero and assume that NaN does not occur.
set_target_properties(_native PROPERTIES
  CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${code}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--threads=0;$<$<BOOL:${PYMONITOR_WERROR}>:--Werror=all-warnings>>")
# torch has a runtime of its own, perhaps of another version. Keep ours out of its sight.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
