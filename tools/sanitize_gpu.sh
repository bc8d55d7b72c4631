#!/usr/bin/env bash
# Usage: sanitize_gpu.sh HOTLOOP_TESTS RESULTS_FOLDER [TOOL...]
# Runs the C++ GPU tests under each of compute-sanitizer's tools, by default all four: on the GPU's
# own kernels, and where Hopper has any, on the portable ones too. The runs go side by side.
set -euo pipefail
tests=$1 results=$2
shift 2
[ $# -gt 0 ] || set -- memcheck racecheck initcheck synccheck
mkdir -p "$results"

declare -A running
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
start() {
  local name=$1 tool=$2 filter=$3
  # Some tests ask for what cannot be had, so CUDA's own error codes are not findings.
  OMP_NUM_THREADS=2 timeout "${SECONDS_EACH:-3600}" compute-sanitizer --tool "$tool" \
    --report-api-errors no --show-backtrace device --error-exitcode 1 \
    "$tests" --gtest_filter="$filter" >"$results/$name.log" 2>&1 &
  running[$name]=$!
}

shards=4
for tool in "$@"; do
  for ((shard = 0; shard < shards; ++shard)); do
    GTEST_TOTAL_SHARDS=$shards GTEST_SHARD_INDEX=$shard start "$tool-$shard" "$tool" '*/cuda'
  done
  HOTLOOP_GPU_PATH=portable start "$tool-portable" "$tool" \
    'CrossEntropy.*/cuda:Nearest.*/cuda:Scatter.*/cuda'
done

failed=0
for name in "${!running[@]}"; do
  wait "${running[$name]}" || {
    echo "FAILED: $name; see $results/$name.log"
    failed=1
  }
done
exit $failed
