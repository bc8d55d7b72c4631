"""Both minimisers on NIST's nonlinear regression problems, by the benchmark that counts them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def test_the_certified_answers_are_found_and_few_wrong_ones_are_ok(device, tmp_path):
    if not (ROOT / "build/nist").is_dir():
        pytest.skip("NIST's problems are not in build/nist, where tools/fetch_nist.sh puts them")
    command = ["-m", "bench.nist", "build/nist", "--device", device, "--json", tmp_path / "out"]
    subprocess.run([sys.executable, *command, "--only", "fit|lbfgs|no tol"], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "out").read_text())
    runs, counts = len(report["runs"]), report["counts"]
    assert runs == 54

    assert counts["fit.curve_fit"]["parameters to 1e-04"] == runs
    assert counts["fit.curve_fit"]["right and ok"] == runs
    # Lanczos1's residuals are so small that rounding its data to float64 changes its deviations.
    assert counts["fit.curve_fit"]["and their deviations"] >= runs - 2

    assert counts["lbfgs.minimize"]["ok but wrong"] <= 3
    assert counts["lbfgs.minimize"]["right and ok"] >= runs - 9
    assert counts["no tolerances"]["right and ok"] == counts["no tolerances"]["right"] >= runs - 4
