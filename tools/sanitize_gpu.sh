#!/usr/bin/env bash
# Usage: sanitize_gpu.sh HOTLOOP_TESTS RESULTS_FOLDER [TOOL...]
# Runs the C++ GPU tests under each of compute-sanitizer's tools, by default all four: on the GPU's
# own kernels, and where Hopper has any, on the portable ones too.
#
# JOBS runs go side by side, each with its own log. A run has TESTS_EACH tests: starting one takes
# seconds, but under racecheck a few tests take minutes, and those had better be apart.
set -euo pipefail
export tests=$1 results=$2
shift 2
[ $# -gt 0 ] || set -- memcheck racecheck initcheck synccheck
mkdir -p "$results"

run() {
  local tool=$1 path=$2 filter=$3
  local log=$results/$tool-$path-${filter%%/*}.log
  [ "$tool" != racecheck ] || export HOTLOOP_TESTS_ONCE=1
  # Some tests ask for what cannot be had, so CUDA's own error codes are not findings.
  if HOTLOOP_GPU_PATH=${path#own} OMP_NUM_THREADS=2 compute-sanitizer --tool "$tool" \
    --report-api-errors no --show-backtrace device --error-exitcode 1 \
    "$tests" --gtest_filter="$filter" >"$log" 2>&1 && grep -q '^\[ *OK \]' "$log"; then
    echo "passed: $tool, $path path: $filter"
  else
    echo "FAILED: see $log"
    return 1
  fi
}
export -f run

list() {
  local tool=$1 path=$2 filter=$3
  # racecheck loses track of launches that several threads make at once. Other tests have this
  # one's kernels.
  [ "$tool" != racecheck ] || filter+='-Sparse.PlansAreIndependentAndCanBeShared/*'
  "$tests" --gtest_list_tests --gtest_filter="$filter" |
    awk '/^[^ ]+\.$/ { suite = $1 } /^  / { print suite $1 }' |
    xargs -n "${TESTS_EACH:-$([ "$tool" = racecheck ] && echo 2 || echo 20)}" | tr ' ' : |
    sed "s/^/$tool $path /"
}

for tool in "$@"; do
  list "$tool" portable 'CrossEntropy.*/cuda:Index.*/cuda:Nearest.*/cuda:Scatter.*/cuda'
  list "$tool" own '*/cuda'
done | xargs -P "${JOBS:-$(nproc)}" -L 1 bash -c 'run "$@"' run
