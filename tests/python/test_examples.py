"""The programs in examples/python, each of which checks its own answer."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = [
    pytest.param(
        path, id=path.stem, marks=[pytest.mark.torch] * ("import torch" in path.read_text())
    )
    for path in sorted((Path(__file__).parents[2] / "examples/python").glob("*.py"))
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_example_runs(program, device, request, tmp_path):
    if "distilgpt2" in program.read_text():
        request.getfixturevalue("distilgpt2")
    done = subprocess.run(
        [sys.executable, program, device], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"on {device}" in done.stdout
    if "savefig" in program.read_text():
        assert (tmp_path / f"{program.stem}.png").stat().st_size > 10_000
