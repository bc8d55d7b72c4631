"""The `hotloop` command, and what the manual says."""

import importlib
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import hotloop
from hotloop.cli import main
from hotloop.examples import Report, bigram, inverse_kinematics, power_flow, stereo

ROOT = Path(__file__).parents[2]


def test_info_says_what_was_found(capsys):
    assert main(["info"]) == 0
    printed, info = capsys.readouterr().out, hotloop.info()
    assert info.instruction_set in printed
    assert (info.gpus[0].name if info.gpus else info.why_no_gpu) in printed


def test_the_demo_passes_its_checks(device, capsys):
    assert main(["demo", "--device", device]) == 0
    verdicts = [
        line for line in capsys.readouterr().out.splitlines() if line.split()[-1:] == ["ok"]
    ]
    assert len(verdicts) == 4
    assert sum(f" {device} " in line for line in verdicts) == 4


def test_the_demo_fails_if_a_check_does(monkeypatch, capsys):
    for example in (bigram, inverse_kinematics, power_flow, stereo):
        report = Report("job", "cpu", "size", 1, "check", passed=example is not power_flow)
        monkeypatch.setattr(example, "run", lambda device, report=report: report)
    assert main(["demo"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 1


@pytest.mark.parametrize(("device", "words"), [("cuda:63", "cannot use"), ("tpu", "must be")])
def test_a_bad_device_gets_one_line(capsys, device, words):
    assert main(["demo", "--device", device]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rich", None)
    assert main(["demo"]) == 1
    assert "[demo] extra" in capsys.readouterr().err


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/rows.md",
        "docs/match.md",
        "docs/sparse.md",
        "docs/lbfgs.md",
        "docs/loss.md",
        "docs/distributed.md",
    ],
)
def test_the_samples_print_what_they_say(page, capsys):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    samples = [each for each in samples if "init_process_group" not in each]  # Those need torchrun.
    assert samples
    exec("\n".join(samples), {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", "\n".join(samples), re.MULTILINE)
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.torch
def test_the_public_names_are_those_listed():
    page = (ROOT / "docs/api.md").read_text()
    listed = dict(re.findall(r"^\| `(hotloop[.\w]*)` \| (.*) \|$", page, re.MULTILINE))
    found = {module.name for module in pkgutil.walk_packages(hotloop.__path__, "hotloop.")}
    assert {"hotloop"} | {n for n in found if not re.search(r"\.(_|cli|examples)", n)} == set(
        listed
    )
    for name, names in listed.items():
        assert set(importlib.import_module(name).__all__) == set(re.findall(r"`(\w+)`", names))
