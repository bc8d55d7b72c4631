"""`hotloop outages`: what it prints and writes, and what it refuses."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from grids import as_matpower
from PIL import Image

from hotloop import grid
from hotloop.cli import main


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def outages(capsys):
    def run(arguments, status=0):
        assert main(["outages", *arguments.split()]) == status
        printed = capsys.readouterr()
        return (printed.err if status else printed.out).splitlines()

    return run


def test_the_summary_ranks_the_outages_of_a_name_or_a_file(outages, device):
    Path("grid.m").write_text(as_matpower(grid.load("case30")), "utf-8-sig", newline="\r\n")
    _, *lines = outages(f"case30 --all --device {device}")
    assert lines == outages(f"grid.m --all --device {device}")[1:]
    assert lines[:4] == [
        "Outages solved: 41 of 41",
        "Outages that diverge: 0",
        "Violations with no outage: 1",
        "  branch 10 (6-8) at 108.8% of 32 MVA",
    ]
    assert lines[5].startswith("  losing branch 10 (6-8): branch 40 (8-28) at 142.5% of 32 MVA")
    assert "  losing branch 34 (25-26): 1 bus, 3.5 MW" in lines


def test_csv_and_json_hold_the_study_and_list_what_diverged(outages):
    Path("list.txt").write_text("66\n380 2\n1\n")
    case = grid.load("case300")
    study = grid.contingencies(case, [[65], [379, 1], [0]])
    worst = study.violations[0]
    assert "  losing branch 66 (23-25)" in outages("case300 --contingencies list.txt --out a.csv")
    diverged, *violations, lost = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert list(diverged.values()) == ["1", "66", "diverged", "", "", "", ""]
    assert list(violations[0].values())[:4] == ["2", "380+2", "undervoltage", "201"]
    assert float(violations[0]["value"]) == worst.value
    assert sum(row["kind"] != "lost_load" for row in violations) == len(study.violations)
    assert (lost["kind"], float(lost["value"])) == ("lost_load", study.lost_load[2])

    outages("case300 --contingencies list.txt --out a.JSON")
    written = json.loads(Path("a.JSON").read_text())
    first, second, third = written["contingencies"]
    assert (written["format"], len(written["violations_with_no_outage"])) == (1, 13)
    assert (first["status"], first["violations"]) == ("diverged", None)
    assert (second["branches"], second["violations"][0]["value"]) == ([380, 2], worst.value)
    assert (third["dead_buses"], third["lost_load"]) == (35, study.lost_load[2])


def test_the_options_reach_the_study(outages):
    case = grid.load("case118")
    case.branch[:, 6] = 150
    Path("grid.m").write_text(as_matpower(case))
    outages("grid.m --rating b --reactive-limits --out a.csv")
    rows = csv.DictReader(Path("a.csv").read_text().splitlines())
    study = grid.contingencies(case, rating="B", reactive_limits=True)
    values = [float(row["value"]) for row in rows if row["limit"]]
    np.testing.assert_equal(np.sort(values), np.sort(study.violations.value))


@pytest.mark.parametrize(
    "text",
    ["1 2\n3\n", "first,second\r\n1,2\r\n3,\r\n", '# N-2\n\n"1";"2"\n3.0\n', "1+2\n3", '"1, 2"\n3'],
)
def test_a_list_of_contingencies_saved_many_ways(outages, text):
    Path("list.txt").write_text(text)
    outages("case9 --contingencies list.txt --out a.json")
    written = json.loads(Path("a.json").read_text())["contingencies"]
    assert [each["branches"] for each in written] == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\n\n0\n", "line 3 has branch 0, but the case's branches are numbered from 1 to 9"),
        ("10", "line 1 has branch 10"),
        ("1\n2.5", "line 2 is not all whole numbers"),
        ("1\n1-4", "line 2 is not all whole numbers"),
        ("1\n1.000", "line 2 is not all whole numbers"),
        ('"1,002"', "line 1 may use a thousands separator"),
        ("contingency,branch\n1,5", "it has a column 'contingency'"),
        ("", "it is empty"),
    ],
)
def test_a_bad_list_gets_one_line_and_the_output_stays(outages, text, cause):
    Path("list.txt").write_text(text)
    Path("a.csv").write_text("kept")
    (line,) = outages("case9 --contingencies list.txt --out a.csv", 1)
    assert line.startswith(f"hotloop: list.txt: {cause}")
    assert Path("a.csv").read_text() == "kept"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("grid.m", "grid.m: line 1: 'hello' is not understood"),
        ("case9 --out a.xlsx", "a.xlsx: its name must end in .csv or .json"),
        ("case9 --plot a.gif", "a.gif: its name must end in .png or .svg or .pdf"),
        ("case9 --out no/a.csv", "no/a.csv: its folder does not exist"),
        ("case9 --contingencies a.csv --out a.csv", "a.csv: it is also an input"),
    ],
)
def test_a_bad_case_or_output_gets_one_line(outages, arguments, message):
    Path("grid.m").write_text("hello")
    Path("a.csv").write_text("1")
    (line,) = outages(arguments, 1)
    assert line.startswith(f"hotloop: {message}")


def test_dc_lines_get_a_note(capsys):
    Path("grid.m").write_text(as_matpower(grid.load("case9")) + "mpc.dcline = [1 2 1];")
    assert main(["outages", "grid.m"]) == 0
    assert capsys.readouterr().err == "hotloop: grid.m: the case's DC lines are left out\n"


def test_the_plot_marks_what_is_beyond_a_limit(outages):
    def marked(ratings, lowest):
        case = grid.load("case9")
        case.branch[:, 5], case.bus[:, 12] = ratings, lowest
        Path("$x^$.m").write_text(as_matpower(case))
        outages("$x^$.m --plot a.png")
        pixels = np.array(Image.open("a.png").convert("RGB"))
        return [(half == (0xC1, 0x54, 0x3C)).all(2).sum() > 1000 for half in np.split(pixels, 2)]

    assert marked(0, 0.5) == [False, False]
    assert marked(50, 0.5) == [True, False]
    assert marked(900, 1) == [False, True]
