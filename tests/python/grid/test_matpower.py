"""Every case that MATPOWER ships, against PYPOWER and, where Octave is installed, MATPOWER."""

import shutil
import subprocess

import numpy as np
import pytest
import scipy.io
from grids import by_pypower, matpower_folder

from hotloop import grid

pytestmark = pytest.mark.filterwarnings("ignore:the case's DC lines")

# For each case: its tables, a plain flow, a flow with reactive limits, and that after some outages.
PROGRAM = """
warning('off', 'all');
for folder = {'lib', 'data', 'mips/lib', 'mp-opt-model/lib', 'mptest/lib'}
    addpath(fullfile(getenv('MATPOWER'), folder{1}));
end
function found = solved(mpc, limits)
    found.success = -1;
    options = mpoption('verbose', 0, 'out.all', 0, 'pf.enforce_q_lims', limits, 'pf.nr.max_it', 20);
    try
        result = runpf(mpc, options);
        if ~result.success % Of MATPOWER's two implementations, the older converges more often.
            result = runpf(mpc, mpoption(options, 'exp.use_legacy_core', 1));
        end
        found = struct('success', result.success, 'bus', result.bus, 'branch', result.branch);
    end
end
for name = strsplit(getenv('CASES'))
    mpc = loadcase(name{1});
    flows = {solved(mpc, 0), solved(mpc, 1)};
    for row = str2num(getenv('ROWS'))
        changed = mpc;
        changed.branch(row, 11) = 0;
        flows{end + 1} = solved(changed, 1);
    end
    save('-v7', [name{1} '.mat'], 'mpc', 'flows');
end
"""


def shipped(most_bytes):
    paths = sorted(matpower_folder().glob("data/case*.m"))
    return [path for path in paths if path.stat().st_size <= most_bytes]


def test_every_case_loads_and_equals_pypower(device):
    paths = shipped(np.inf)
    assert len(paths) >= 78
    for path in paths:
        case = grid.load(path)
        flow = grid.power_flow(case, device=device)
        assert flow.ok, path.name
        if expected := by_pypower(case):
            assert abs(flow.voltage[0] - expected[0]).max() < 1e-6, path.name


@pytest.fixture
def by_matpower(tmp_path):
    if not (octave := shutil.which("octave-cli")):
        pytest.skip("Octave is not installed")

    def run(paths, rows=()):
        (tmp_path / "program.m").write_text(PROGRAM)
        settings = {
            "MATPOWER": str(matpower_folder()),
            "CASES": " ".join(path.stem for path in paths),
            "ROWS": " ".join(str(row + 1) for row in rows),
        }
        subprocess.run([octave, "--norc", "program.m"], cwd=tmp_path, env=settings, check=True)
        return [tmp_path / f"{path.stem}.mat" for path in paths]

    return run


def assert_equal_flows(flow, i, theirs, name):
    voltage = theirs["bus"][:, 7] * np.exp(1j * np.radians(theirs["bus"][:, 8]))
    power = theirs["branch"][:, [13, 15]] + 1j * theirs["branch"][:, [14, 16]]
    assert abs(flow.voltage[i] - voltage)[flow.voltage[i] != 0].max() < 1e-6, name
    assert abs(flow.branch_power[i] - power).max() < 1e-4, name


def test_tables_flows_and_reactive_limits_equal_matpowers(by_matpower):
    paths = shipped(1_600_000)
    limited = 0
    for path, saved in zip(paths, by_matpower(paths), strict=True):
        case, theirs = grid.load(path), grid.load(saved)
        for name, table in vars(case).items():
            np.testing.assert_allclose(table, getattr(theirs, name), rtol=1e-14, err_msg=path.name)
        plain, with_limits = scipy.io.loadmat(saved, simplify_cells=True)["flows"]
        if plain["success"] != 1:
            continue
        assert_equal_flows(grid.power_flow(case), 0, plain, path.name)
        flow = grid.power_flow(case, reactive_limits=True)
        if with_limits["success"] == 1:
            assert_equal_flows(flow, 0, with_limits, path.name)
            limited += not np.allclose(plain["bus"], with_limits["bus"])
        elif with_limits["success"] == 0:
            assert not flow.ok, path.name
    assert limited > 20


def test_reactive_limits_after_outages_equal_matpowers(by_matpower):
    paths = [
        matpower_folder() / f"data/{name}.m" for name in ("case39", "case118", "case_RTS_GMLC")
    ]
    rows = range(40)
    for path, saved in zip(paths, by_matpower(paths, rows), strict=True):
        flow = grid.power_flow(path, outages=[[row] for row in rows], reactive_limits=True)
        whole = [row for row in rows if flow.voltage[row].all()]
        flows = scipy.io.loadmat(saved, simplify_cells=True)["flows"][2:]
        solved = [row for row in whole if flows[row]["success"] == 1]
        assert len(solved) > 25
        for row in solved:
            assert_equal_flows(flow, row, flows[row], f"{path.name}, row {row}")
