#!/usr/bin/env bash
# Builds Horovod against a current torch, once, and runs two_ranks.py under it.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/horovod
export PATH=$work/venv/bin:$PATH

if [ ! -e "$work/built" ]; then
  rm -rf "$work"
  "${1:-python3}" -m venv "$work/venv"
  pip install --quiet torch==2.13.0 numpy 'cmake<4' 'setuptools<80' wheel packaging pytest
  pip download --quiet --no-deps --no-build-isolation --no-binary horovod -d "$work" horovod==0.28.1
  tar -xf "$work"/horovod-*.tar.gz -C "$work"
  # Its last release predates the C++ standard that torch's headers need.
  sed -i 's/CMAKE_CXX_STANDARD 14/CMAKE_CXX_STANDARD 20/' "$work"/horovod-*/horovod/torch/CMakeLists.txt
  LDFLAGS=-Wl,--allow-multiple-definition MAKEFLAGS=-j2 HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 \
    HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 HOROVOD_WITHOUT_MXNET=1 \
    pip install --quiet --no-build-isolation "$work"/horovod-*/
  touch "$work/built"
fi
PYMONITOR_CUDA=0 pip install --quiet .

# The launcher listens on every interface, so it gets a network that has only loopback.
unshare --net --map-root-user sh -c 'ip link set lo up && timeout 300 horovodrun --gloo -np 2 \
  -H 127.0.0.1:2 --network-interface lo python tests/horovod/two_ranks.py'
