#!/usr/bin/env bash
# Usage: check_aarch64.sh [GoogleTest's arguments]
# Cross-compiles the CPU library and its tests for AArch64, and runs them under qemu. It needs
# Debian's g++-aarch64-linux-gnu, qemu-user and googletest, and the CMake and Eigen of `make test`.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/build/venv/bin:$PATH
build=$PWD/build/aarch64
cross=(-G Ninja -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_BUILD_TYPE=Release
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)

cmake -S /usr/src/googletest -B "$build/googletest" "${cross[@]}" -DCMAKE_INSTALL_PREFIX="$build/prefix"
cmake --build "$build/googletest" --target install

# Eigen is only headers, so pip's serves. Its METIS is for this machine, and must not be found.
eigen=$(dirname "$(find build/venv -name Eigen3Config.cmake -print -quit)")
cmake -S . -B "$build/hotloop" "${cross[@]}" -DCMAKE_PREFIX_PATH="$build/prefix" \
  -DEigen3_DIR="$PWD/$eigen" -DHOTLOOP_CUDA=OFF -DHOTLOOP_TESTS=ON -DHOTLOOP_WERROR=ON
cmake --build "$build/hotloop" --target hotloop_tests --parallel "$(nproc)"
qemu-aarch64 -L /usr/aarch64-linux-gnu "$build/hotloop/tests/cpp/hotloop_tests" \
  --gtest_filter='-*/cuda' --gtest_brief=1 "$@"
