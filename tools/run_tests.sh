#!/usr/bin/env bash
# Usage: run_tests.sh BUILD PYTHON [pytest arguments]
# Runs the C++ tests of a build folder and then the Python tests, and says what was skipped and why.
set -euo pipefail
build=$1 python=$2
shift 2
PATH=$(dirname "$python"):$PATH

ctest --test-dir "$build" --output-on-failure --no-tests=error
grep '^Skipped: ' "$build/Testing/Temporary/LastTest.log" || true
"$python" -m pytest --quiet "$@"
