#!/usr/bin/env bash
# Usage: [STEPS="build test memcheck bench"] [TIME_LIMIT=1h]
#        check_gpu.sh [RESULTS_FOLDER [benchmark arguments]]
# On a GPU machine, with no network: builds, runs every test with the C++ GPU tests again under
# compute-sanitizer, and runs the benchmark. TIME_LIMIT stops a check that hangs. It is generous,
# since the tests wait mostly for the host, and one host can be several times slower than another.
#
# It installs nothing but hotloop, into build/gpu. The machine needs nvcc, CMake, Eigen, GoogleTest,
# PyTorch, CuPy, and the Python packages of pyproject.toml's `demo` extra and `test` group.
set -euo pipefail
results=$(realpath -m "${1:-$(dirname "$0")/../build/gpu/results}")
shift || true
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
limited=(timeout --verbose "${TIME_LIMIT:-1h}")
mkdir -p "$results"
export PYTHONPATH=$PWD/build/gpu/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false

step_build() {
  "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
    --target build/gpu/site . -C build-dir=build/gpu/cmake -C build.targets=all \
    -C cmake.define.HOTLOOP_CUDA=ON -C cmake.define.HOTLOOP_TESTS=ON
}

# Runs a command with a log of its own, and says how it went.
check() {
  local name=$1 start=$SECONDS status=0
  shift
  OMP_NUM_THREADS=2 "${limited[@]}" "$@" >"$results/$name.log" 2>&1 || status=$?
  local outcome="$((SECONDS - start)) s: $name"
  case $status in
    0) echo "passed in $outcome" ;;
    124) echo "STOPPED by TIME_LIMIT after $outcome; see $results/$name.log" ;;
    *) echo "FAILED in $outcome; see $results/$name.log" ;;
  esac
  return $status
}

step_test() {
  # Without a GPU or CuPy their tests would be skipped, and that must not pass for success here.
  "$python" -m hotloop info
  "$python" -c 'import sys, cupy, hotloop; sys.exit(hotloop.info().why_no_gpu or None)'

  # The checks spend most of their time on the host, so many run at once.
  local pytest=("$python" -m pytest --quiet --tb=short -p no:cacheprovider) failed=0
  local alone=tests/python/core/test_stress.py # It measures the GPU's free memory.
  check ctest ctest --test-dir build/gpu/cmake --parallel 4 --output-on-failure --no-tests=error &
  check pytest "${pytest[@]}" --numprocesses "$(nproc)" --dist worksteal --ignore $alone || failed=1
  wait $! || failed=1
  check stress "${pytest[@]}" $alone || failed=1
  return $failed
}

# Processes take turns on the GPU, and under the sanitizer more than a few are slower in all.
step_memcheck() {
  JOBS=${JOBS:-5} check memcheck tools/sanitize_gpu.sh build/gpu/cmake/tests/cpp/hotloop_tests \
    "$results" memcheck
}

step_bench() {
  "${limited[@]}" "$python" -m bench --device cuda --json "$results/bench.json" "$@" 2>&1 |
    tee "$results/bench.log"
}

for step in ${STEPS:-build test memcheck bench}; do
  start=$SECONDS
  "step_$step" "$@"
  echo "check_gpu: $step passed in $((SECONDS - start)) s"
done
