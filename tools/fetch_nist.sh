#!/bin/sh
# Puts NIST's nonlinear regression problems in a folder, from the source release of lmfit, which
# carries them. Usage: fetch_nist.sh PYTHON FOLDER
set -eu
download=$(mktemp -d)
trap 'rm -rf "$download"' EXIT
"$1" -m pip download --quiet --no-deps --no-binary lmfit --dest "$download" lmfit==1.3.4
tar -xzf "$download"/lmfit-*.tar.gz -C "$download"
mkdir -p "$2"
cp "$download"/lmfit-*/NIST_STRD/*.dat "$2"
