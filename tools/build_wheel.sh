#!/usr/bin/env bash
# Usage: build_wheel.sh
# Builds into dist/ one manylinux wheel for Python 3.12 and later, and for every recent GPU. It needs
# micromamba on Debian or Ubuntu, and fetches all its other tools into build/wheel.
#
# CUDA 12.9's static runtime works with the drivers of both CUDA 12 and CUDA 13. The wheel's tag
# follows from the compiler's libstdc++, and not from this machine's libraries.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/build/wheel/tools

if [ ! -x "$tools/bin/nvcc" ]; then
  micromamba create --quiet --yes --prefix "$tools" --channel conda-forge python=3.12 pip patchelf \
    cuda-version=12.9 cuda-nvcc cuda-cudart-static gxx_linux-64=12 sysroot_linux-64=2.28
fi
export PATH=$tools/bin:$PATH CXX=$tools/bin/x86_64-conda-linux-gnu-g++ CUDACXX=$tools/bin/nvcc
export CUDAHOSTCXX=$CXX NVCC_CCBIN=$CXX
# CMake would otherwise take the runtime of any other toolkit on the machine.
export CMAKE_LIBRARY_PATH=$tools/targets/x86_64-linux/lib
unset PYTHONPATH CUDA_HOME CUDA_PATH LIBRARY_PATH

# The build is not isolated, since auditwheel must afterwards find the METIS that was linked.
python -m pip install --quiet --upgrade pip
python -m pip install --quiet --group wheel
rm -rf build/wheel/raw
# The wheel keeps its licences under the path that they have here.
mkdir third-party
trap 'rm -r third-party' EXIT
packages=$tools/lib/python3.12/site-packages
cp THIRD_PARTY.md /usr/share/common-licenses/{Apache-2.0,GPL-3,MPL-2.0} \
  "$tools/share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION" third-party
cp "$packages"/nanobind-*.dist-info/licenses/LICENSE third-party/nanobind
# These two have their licences only as their headers' first comments.
sed '/\*\//q' "$packages/nanobind/ext/robin_map/include/tsl/robin_map.h" >third-party/robin-map
sed '/\*\//q' "$tools/targets/x86_64-linux/include/cub/cub.cuh" >third-party/cub
# The wheel's own compression packs PTX better if nvcc has not packed it first.
python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir build/wheel/raw . \
  -C build-dir=build/wheel/cmake -C wheel.py-api=cp312 -C cmake.define.HOTLOOP_WHEEL=ON \
  -C 'wheel.license-files=third-party/*' -C cmake.define.CMAKE_CUDA_FLAGS=--no-compress \
  -C cmake.define.HOTLOOP_CUDA=ON -C 'cmake.define.HOTLOOP_CUDA_TARGETS=80;86;89;90;100;120'
auditwheel repair --zip-compression-level 9 --wheel-dir dist build/wheel/raw/*.whl
