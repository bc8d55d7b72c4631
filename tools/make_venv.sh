#!/usr/bin/env bash
# Usage: make_venv.sh PYTHON FOLDER [venv options]
# Makes a virtual environment with a recent pip, or says what is missing.
set -euo pipefail
python=$1 folder=$2
shift 2

fail() {
  echo "hotloop: $1" >&2
  exit 1
}

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
  fail "Python 3.11 or later is needed; name it with make PYTHON=..."
"$python" -c 'import ensurepip' 2>/dev/null ||
  fail "this Python cannot make virtual environments; on Debian or Ubuntu, install python3-venv"
"$python" -c 'import os, sysconfig as s; os.stat(s.get_path("include") + "/Python.h")' 2>/dev/null ||
  fail "Python's headers are missing; install python3-dev (Debian, Ubuntu) or python3-devel (Fedora)"
command -v "${CXX:-c++}" >/dev/null || fail "a C++20 compiler is needed; install g++ 12 or later"

"$python" -m venv --clear "$@" "$folder"
# Dependency groups need pip 25.1. Without bin/pip, the next run starts this script again.
"$folder/bin/python" -m pip install --quiet 'pip>=25.1' || {
  rm -f "$folder/bin/pip"
  fail "pip could not reach its package index"
}
