#!/usr/bin/env bash
# Usage: check_packaging.sh
# Installs the last commit from a wheel, from the sdist and from a git+file URL, each into a new
# virtual environment outside the checkout, and runs the demo there: first with nvcc hidden, and
# then, if there is one, with it. That is six whole builds.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
python=$(command -v "${PYTHON:-python3}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH CUDACXX CUDA_PATH

git clone --quiet "$checkout" source
"$checkout/tools/make_venv.sh" "$python" builder
builder/bin/pip install --quiet build
builder/bin/python -m build --sdist --outdir . source >/dev/null

try() {
  local cuda=$1 name=$2 from=$3
  "$checkout/tools/make_venv.sh" "$python" user
  user/bin/pip install --quiet --no-cache-dir "hotloop[demo] @ $from"
  user/bin/hotloop demo
  user/bin/python - "$cuda" <<'PYTHON'
import sys
from pathlib import Path

import hotloop

assert bool(hotloop.info().cuda_version) == (sys.argv[1] == "with"), hotloop.info()
assert all((Path(hotloop.__file__).parent / name).exists() for name in ("py.typed", "_core.pyi"))
PYTHON
  echo "passed: $name, $cuda nvcc"
}

try_all() {
  builder/bin/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir "$1" ./source
  try "$1" wheel "file://$(realpath "$1"/*.whl)"
  try "$1" sdist "file://$(realpath hotloop-*.tar.gz)"
  try "$1" git "git+file://$checkout"
}

# nvcc may share a folder with the compiler, so the rest of PATH is linked into one without it.
mkdir bin
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}"; do
  [ ! -d "$folder" ] || find -H "$folder" -mindepth 1 -maxdepth 1 ! -name nvcc -exec ln -s -t bin {} + 2>/dev/null || true
done
PATH=$scratch/bin try_all without
if command -v nvcc >/dev/null; then try_all with; fi
