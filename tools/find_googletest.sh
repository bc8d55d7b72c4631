#!/usr/bin/env bash
# Usage: find_googletest.sh FOLDER
# Where GoogleTest is not installed but apt has it, unpacks it into FOLDER, which needs no root.
# Prints the prefix to search. If there is still none, CMake names the packages to install.
set -uo pipefail
mkdir -p "$1" && cd "$1" || exit
if [ ! -d usr ] && ! echo '#include <gmock/gmock.h>' | "${CXX:-c++}" -E -x c++ - >/dev/null 2>&1; then
  if command -v apt-get >/dev/null && apt-get download libgtest-dev libgmock-dev >&2; then
    for package in *.deb; do dpkg -x "$package" .; done
  fi
fi
echo "$PWD/usr"
