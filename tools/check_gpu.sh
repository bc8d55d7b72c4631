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

"$python" -m pip install --quiet --no-index --no-build-isolation --no-deps --upgrade \
  --target build/gpu/site . -C build-dir=build/gpu/cmake -C build.targets=all \
  -C cmake.define.HOTLOOP_CUDA=ON -C cmake.define.HOTLOOP_TESTS=ON
# Without a GPU its tests would be skipped, and that must not pass for success here.
"$python" -m hotloop info
"$python" -c 'import sys, hotloop; sys.exit(hotloop.info().why_no_gpu or None)'

# The sanitizer spends most of its time on the host, so shards of it run beside the tests. Some tests
# ask for what cannot be had, so CUDA's own error codes are not findings.
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
shards=()
for shard in 0 1 2 3; do
  GTEST_TOTAL_SHARDS=4 GTEST_SHARD_INDEX=$shard timeout 600 \
    compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
    build/gpu/cmake/tests/cpp/hotloop_tests --gtest_filter='*/cuda' --gtest_brief=1 \
    >"$results/memcheck-$shard.log" 2>&1 &
  shards+=($!)
done
CTEST_PARALLEL_LEVEL=4 timeout 600 tools/run_tests.sh build/gpu/cmake "$python" 2>&1 | tee "$results/tests.log"
failed=0
for shard in "${shards[@]}"; do wait "$shard" || failed=1; done
cat "$results"/memcheck-*.log
[ $failed = 0 ]

timeout 1200 "$python" -m bench --device cuda --json "$results/bench.json" "$@" 2>&1 |
  tee "$results/bench.log"
