#!/usr/bin/env bash
# Builds a manylinux wheel with the CUDA kernels into dist/. Every tool comes from conda-forge, so
# nothing of this machine's own reaches the wheel.
# Usage: build_wheel.sh PYTHON_VERSION
set -euo pipefail
cd "$(dirname "$0")/.."
python_version=$1
work=$PWD/build/wheel
tools=$work/python-$python_version

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "make wheel takes its compilers from conda-forge. Install micromamba, mamba or conda." >&2
  exit 1
fi

packages=(
  # A driver of CUDA 12 or 13 runs this release's code, and only it and 12.8 know sm_70 to sm_120.
  cuda-nvcc-impl=12.9 cuda-cudart-static=12.9
  # torch's own wheels need this glibc. A later GCC would need a newer libstdc++ than goes with it.
  sysroot_linux-64=2.28 gxx_impl_linux-64=10
  "python=$python_version" pip python-build wheel auditwheel patchelf
)
if [[ ! -f $tools/packages || $(< "$tools/packages") != "${packages[*]}" ]]; then
  rm -rf "$tools"
  "$conda" create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
    "${packages[@]}"
  echo "${packages[*]}" > "$tools/packages"
fi

unset CMAKE_ARGS CXXFLAGS LDFLAGS CUDAFLAGS NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS
export PATH=$tools/bin:$PATH
export CXX=$tools/bin/x86_64-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX CUDACXX=$tools/bin/nvcc PYMONITOR_CUDA=1
export TORCH_CUDA_ARCH_LIST="7.0 7.5 8.0 8.6 9.0 10.0 12.0+PTX"

built=$work/built
rm -rf "$built"
python -m build --outdir "$built/first" .
# conda's GCC writes its own folder into each module, where a user's loader would then look.
wheel unpack --dest "$built/unpacked" "$built"/first/*.whl
patchelf --remove-rpath "$built"/unpacked/*/pymonitor/*.so
wheel pack --dest-dir "$built" "$built"/unpacked/*
auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist "$built"/*.whl
