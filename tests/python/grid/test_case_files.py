"""Loading cases: files give the values that MATLAB would, or an error with the line."""

import gzip
import re

import numpy as np
import pytest
import scipy.io
from grids import as_matpower
from pypower import api as pypower

from hotloop import grid


@pytest.fixture
def case():
    return grid.load("case30")


@pytest.fixture
def load(tmp_path):
    def from_content(content):
        path = tmp_path / "grid.m"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return grid.load(path)

    return from_content


@pytest.mark.parametrize(
    "resave",
    [
        str.upper,
        str.lower,
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" * 200_000 + text.replace("\n", "\n \n"),
        lambda text: text.replace("\t", ","),
        lambda text: text.replace("\t", ", "),
        lambda text: text.replace("\t", "\xa0"),
        lambda text: text.replace("\t", " ... more\n").replace(";", ""),
        lambda text: text + "%{\n%{\n%}\nmpc.bus = [];\n%}\n",
        lambda text: re.sub(r"\d\.\d+", r"\g<0>D-00", text),
        lambda text: text.replace("mpc", "grid"),
        lambda text: text.replace("mpc =", "[baseMVA, bus, gen, branch] =").replace("mpc.", ""),
        lambda text: text.partition("\n")[2],
        lambda text: text.replace("% mpc.baseMVA = 1;", "mpc = struct();"),
        lambda text: text + "mpc.bus_name = {'it''s 5% ]'; \"b;\"};\nmpc.dcline = [];\nend\n",
        lambda text: text + "return;\nmpc.bus = [];\n",
        lambda text: text + "function helper\nmpc.bus = [];\n",
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_one_case_saved_many_ways(case, load, resave):
    np.testing.assert_equal(vars(load(resave(as_matpower(case)))), vars(case))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x = 50/3;", 50 / 3),
        ("x = -2^2 + 10 * 2^-1 - 1e-1;", 0.9),
        ("x = 2^3^2 / 4 / 2;", 8),
        ("x = 1 + (1 < 2 | 0 & 0) + ~3;", 2),
        ("y = [1 -2; 3 sqrt(16)]'; x = y(1, end);", 3),
        ("y = 1:2:6; z = y; z(1, [1 2]) = [7; 8]; x = y(1, 2) + z(1, 2);", 11),
        ("a = 2; y = [a a]; a = 3; x = y(1, 1);", 2),
        ("[~, PV, REF] = idx_bus; define_constants; pf = 0.5; x = REF + PF + pf;", 17.5),
        ("x = 1; if x > 1, x = 2; elseif x == 1\nx = 3;\nelse x = 4; end", 3),
        ("x = 5; if 0\nfor i = 1:3\nanything(i);\nend\nif 1, x = 6; else, x = 7; end\nend", 5),
        ("k = find(mpc.bus(:, 3) > 25); x = mpc.bus(k(1, 1), 1) * cos(acos(0.5));", 4),
    ],
)
def test_code_means_what_it_does_in_matlab(case, load, code, expected):
    loaded = load(f"{as_matpower(case)}{code}\nmpc.baseMVA = x;")
    assert loaded.base_mva == pytest.approx(expected)


def test_code_may_edit_the_tables(case, load):
    code = """mpc.branch(mpc.branch(:, 1) == 4, 11) = 0;
        mpc.branch([2 3], :) = [];
        mpc.branch(end + 1, :) = mpc.branch(1, :);
        mpc.bus(:, [3, 4]) = mpc.bus(:, 3:4) ./ 1e3;
        mpc.gen = [mpc.gen; mpc.gen];"""
    loaded = load(as_matpower(case) + code)
    case.branch[case.branch[:, 0] == 4, 10] = 0
    case.branch = case.branch[[0, *range(3, 41), 0]]
    case.bus[:, 2:4] /= 1e3
    case.gen = np.vstack([case.gen] * 2)
    np.testing.assert_equal(vars(loaded), vars(case))


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("mpc = scale_load(2, mpc);", "replaces the whole of mpc"),
        ("mpc.bus = scale(mpc.bus);", "'scale' is not understood"),
        ("mpc.x = evalc('mpc.bus(1, 3) = 0');", "'evalc' is not understood"),
        ("eval('mpc.bus(1, 3) = 0');", "is not understood"),
        ("for i = 1:3, mpc.bus(i, 3) = 0; end", "'for i = 1:3' is not understood"),
        ("mpc.bus(:, 3) *= 2;", "is not understood"),
        ("mpc.bus(3) = 0;", "both rows and columns"),
        ("x = mpc.bus(31, 3);", "the index 31 is not one of 1 to 30"),
        ("mpc.bus(1.5, 3) = 0;", "the index 1.5"),
        ("mpc.branch(2, :) = [1 2];", "values in (1, 13) places"),
        ("mpc.branch(:, 2) = [];", "only whole rows"),
        ("mpc.Bus(5, 3) = 1;", "mpc.Bus differs from mpc.bus only in case"),
        ("x = mpc.bus * mpc.bus;", "* is not understood between"),
        ("x = sqrt(-1);", "invalid value"),
        ("x = [a - 1];", "'a' is not understood"),
        ("x = 1:1e12;", "more than the limit"),
        ("x = " + "(" * 5000 + ")" * 5000, "nested too deeply"),
        ("x = [1 2", "never closed"),
    ],
)
def test_other_code_is_refused_with_its_line(case, load, code, cause):
    text = as_matpower(case) + "x = ... going on\n 1; %{\n"
    with pytest.raises(ValueError, match=rf"line {text.count(chr(10)) + 1}: .*{re.escape(cause)}"):
        load(text + code)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-200], "may be truncated"),
        (lambda text: text + "if 1\n", "may be truncated"),
        (lambda text: text.partition("mpc.branch")[0], "mpc.branch is not set"),
        (lambda text: text.replace("21.7", "21,7"), "row 2 of mpc.bus: it may use a decimal comma"),
        (lambda text: text.replace("\t", ",").replace("135.0", "135,0"), "decimal comma"),
        (lambda text: text.replace("= 100.0", "= 100,5"), "write decimals with a point"),
        (lambda text: text.replace("= 100.0", "= Inf"), "must be a positive number"),
        (lambda text: text.replace("\t135.0", ",,135.0"), "row 1 of mpc.bus: it has an empty cell"),
        (lambda text: text.replace("\t", ";"), "a semicolon ends a row"),
        (lambda text: text.replace("21.7", "21 7"), "row 2 of mpc.bus has 14 columns, not 13"),
        (lambda text: text.replace("21.7", "21 - 7"), "row 2 of mpc.bus: it ends too soon"),
        (lambda text: text.replace("21.7", "Inf"), "row 2 of mpc.bus has NaN or infinity"),
        (lambda text: text.replace("% bus\n1.0", "% bus\n2"), "the same bus number as row 1"),
        (lambda text: text.replace("% bus\n1.0", "% bus\n1.5"), "negative or not whole"),
        (lambda text: text.replace("% gen\n1.0", "% gen\n1234567"), "names bus 1234567, which"),
        (lambda text: text.replace("% bus\n1.0\t3.0", "% bus\n1.0\t7"), "a type other than"),
        (lambda text: text + "mpc.gen(:, 8) = 0;", "no generator is in service"),
        (lambda text: text + "mpc.gen = mpc.gen(:, 1:9);", "has 9 columns, and needs 10"),
        (lambda text: text + "mpc.bus = 'none';", "mpc.bus must hold real numbers"),
        (lambda _: "# Created by Octave 7\n# name: mpc\n100", "save_default_options('-v7')"),
        (lambda _: "hello", "line 1: 'hello' is not understood"),
        (lambda _: b"MATLAB 5.0 MAT-file", "truncated or damaged"),
        (lambda _: b"MATLAB 7.3".ljust(124) + b"\0\2IM" + bytes(99), "save it again with -v7"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(case, load, spoil, cause):
    with pytest.raises(ValueError, match=rf"grid\.m: .*{re.escape(cause)}"):
        load(spoil(as_matpower(case)))


@pytest.mark.parametrize("name", ["mpc", "case30", None])
def test_a_mat_file_holds_a_structure_or_its_fields(case, tmp_path, name):
    case.gen = case.gen[:1]
    fields = pypower.case30() | {"gen": case.gen}
    scipy.io.savemat(tmp_path / "a.mat", {name: fields} if name else fields, do_compression=True)
    np.testing.assert_equal(vars(grid.load(str(tmp_path / "a.mat"))), vars(case))


def test_a_dict_is_copied_and_may_be_as_pandapower_makes_it(case):
    given = pypower.case30()
    grid.load(given).bus[:] = 0
    given |= {"branch": given["branch"].astype(complex), "internal": {}, "svc": np.empty((0, 11))}
    np.testing.assert_equal(vars(grid.load(given)), vars(case))
    with pytest.warns(UserWarning, match="shunt conductances are left out"):
        grid.load(given | {"branch_g": np.ones(41)})


def test_dc_lines_are_left_out_with_a_warning(case, load):
    with pytest.warns(UserWarning, match="DC lines are left out") as warned:
        load(as_matpower(case) + "mpc.dcline = [1 2 1 10 9];")
    assert warned[0].filename == __file__


def test_what_is_no_case_is_refused():
    with pytest.raises(ValueError, match="neither a file nor one of PYPOWER's cases"):
        grid.load("case1234")
    with pytest.raises(TypeError, match="expected a path, a name or a dict, got int"):
        grid.load(9)
