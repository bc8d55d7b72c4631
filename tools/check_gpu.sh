#!/usr/bin/env bash
# Usage: check_gpu.sh [RESULTS_FOLDER [benchmark arguments]]
# On a GPU machine, with no network: builds, runs every test, runs the GPU tests again under
# compute-sanitizer, and runs the benchmark.
#
# It installs nothing but hotloop, into build/gpu. The machine needs nvcc, CMake, Eigen, GoogleTest,
# PyTorch, and the Python packages of pyproject.toml's `demo` extra and `test` group.
set -euo pipefail
results=$(realpath -m "${1:-$(dirname "$0")/../build/gpu/results}")
shift || true
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
mkdir -p "$results"
export PYTHONPATH=$PWD/build/gpu/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false

"$python" -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
  --target build/gpu/site . -C build-dir=build/gpu/cmake -C build.targets=all \
  -C cmake.define.HOTLOOP_CUDA=ON -C cmake.define.HOTLOOP_TESTS=ON
# Without a GPU its tests would be skipped, and that must not pass for success here.
"$python" -m hotloop info
"$python" -c 'import sys, hotloop; sys.exit(hotloop.info().why_no_gpu or None)'

# The checks spend most of their time on the host, so they all run at once, each with its own log.
declare -A running
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
start() {
  local name=$1
  shift
  OMP_NUM_THREADS=2 timeout 600 "$@" >"$results/$name.log" 2>&1 &
  running[$name]=$!
}

start memcheck tools/sanitize_gpu.sh build/gpu/cmake/tests/cpp/hotloop_tests "$results" memcheck
start ctest ctest --test-dir build/gpu/cmake --parallel 4 --output-on-failure --no-tests=error
alone=tests/python/test_stress.py  # It measures the GPU's free memory.
for file in tests/python/test_*.py; do
  [ "$file" != $alone ] || continue
  start "$(basename "$file" .py)" "$python" -m pytest --quiet -p no:cacheprovider "$file"
done

failed=0
for name in "${!running[@]}"; do
  if wait "${running[$name]}"; then
    echo "passed: $name"
  else
    echo "FAILED: $name; see $results/$name.log"
    failed=1
  fi
done
timeout 600 "$python" -m pytest --quiet -p no:cacheprovider $alone | tee "$results/test_stress.log"
[ $failed = 0 ]

timeout 1200 "$python" -m bench --device cuda --json "$results/bench.json" "$@" 2>&1 |
  tee "$results/bench.log"
