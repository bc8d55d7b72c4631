"""The `hotloop` command, and what the manual says."""

import sys
from pathlib import Path

import pytest

import hotloop
from hotloop.cli import main
from hotloop.cli.demo import bigram, inverse_kinematics, power_flow, spots, stereo
from hotloop.cli.demo.report import Report

ROOT = Path(__file__).parents[3]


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
    assert len(verdicts) == 5
    assert sum(f" {device} " in line for line in verdicts) == 5


def test_the_demo_fails_if_a_check_does(monkeypatch, capsys):
    for job in (bigram, inverse_kinematics, power_flow, spots, stereo):
        report = Report("job", "cpu", "size", 1, "check", passed=job is not power_flow)
        monkeypatch.setattr(job, "run", lambda device, report=report: report)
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
