"""The cache of compiled programs, and finding NVRTC."""

import os
from types import SimpleNamespace

import pytest
from cuda import pathfinder
from cuda.bindings import driver, nvrtc

import hotloop
from hotloop._compile import CompileError, Program
from hotloop._compile.cache import cached
from hotloop._compile.nvrtc import Nvrtc, check_driver


class Counting:
    def __init__(self, version="1"):
        self.identity, self.runs = [version], 0

    def compile(self, program):
        self.runs += 1
        return program.text.encode()

    def fetch(self, text):
        with cached(self, Program(text, {}, "main", "source")) as path:
            assert path.read_bytes().startswith(text.encode())
            return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path))
    return tmp_path / "objectives"


def test_the_cache_is_keyed_and_rebuilds_what_is_damaged(folder):
    compiler, newer = Counting(), Counting("2")
    path = compiler.fetch("one")
    assert compiler.fetch("one") == path != newer.fetch("one")
    assert (compiler.runs, newer.runs, folder.stat().st_mode & 0o777) == (1, 1, 0o700)
    for damage in (b"", path.read_bytes()[:-1], compiler.fetch("two").read_bytes()):
        path.write_bytes(damage)
        compiler.fetch("one")
    assert compiler.runs == 5
    assert len(list(folder.iterdir())) == 3


@pytest.mark.usefixtures("folder")
def test_a_source_with_a_header_of_its_own_is_not_cached():
    compiler = Counting()
    for _ in range(2):
        compiler.fetch('#include "/home/me/model.h"')
    assert compiler.runs == 2


def test_a_cache_that_others_can_open_is_not_used(folder):
    compiler = Counting()
    compiler.fetch("one")
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="only its owner"):
        assert compiler.fetch("one").parent != folder
    assert compiler.runs == 2


def test_a_missing_nvrtc_is_named_with_its_remedy(monkeypatch):
    def search():
        raise pathfinder.DynamicLibNotFoundError

    monkeypatch.setattr(nvrtc, "nvrtcVersion", search)
    with pytest.raises(CompileError, match=r"install hotloop\[cuda12\]"):
        Nvrtc(80)


def test_the_toolkit_of_the_nvcc_on_the_path_is_searched(monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)

    def search():
        assert os.environ["CUDA_HOME"] == str(tmp_path)
        return 0, 13, 0

    monkeypatch.setattr(nvrtc, "nvrtcVersion", search)
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [80]))
    assert Nvrtc(80).major == 13
    assert "CUDA_HOME" not in os.environ


def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(device, monkeypatch):
    program = Program("__global__ void f() {}", {}, "f", "f")
    try:
        assert Nvrtc(80).compile(program).startswith(b"\x7fELF")
    except CompileError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 900]))
    assert b".target sm_75" in Nvrtc(89).compile(program)
    y = hotloop.to_device([0.0, 2, 16], device)
    found = hotloop.fit.curve_fit(lambda x, a: x * x * x * a, [0, 1, 2], y, [1])
    assert hotloop.to_host(found.params) == pytest.approx([2])


def test_nvrtc_may_be_older_than_the_driver_but_not_newer(monkeypatch):
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (driver.CUresult.CUDA_SUCCESS, 12080))
    for major in (11, 12):
        check_driver(SimpleNamespace(major=major))
    with pytest.raises(CompileError, match=r"NVRTC 13 was found, .* supports only CUDA 12"):
        check_driver(SimpleNamespace(major=13))
