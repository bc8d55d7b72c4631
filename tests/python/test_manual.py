"""The manual against the library: its samples run, and its lists of names are complete."""

import importlib
import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import hotloop

ROOT = Path(__file__).resolve().parents[2]


def samples_of(page):
    """A page's Python blocks, which continue one another, less those that need torchrun."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in blocks if "torch.distributed" not in block]


def sample_programs():
    """Each page without its PyTorch blocks, and whole if it has any."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        if page.name == "harmonize.md":  # It needs pictures, so that command's tests run it.
            continue
        blocks = samples_of(page)
        plain = [block for block in blocks if "import torch" not in block]
        if plain:
            yield pytest.param("\n".join(plain), id=page.name)
        if plain != blocks:
            yield pytest.param("\n".join(blocks), id=f"{page.name}-torch", marks=pytest.mark.torch)


@pytest.mark.parametrize("program", list(sample_programs()))
def test_the_samples_print_what_they_say(program, capsys):
    exec(program, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", program, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.torch
def test_each_job_in_the_readme_runs():
    import jax
    import torch

    for name in ("hotloop.jax", "hotloop.torch"):
        importlib.import_module(name)
    pair, times = torch.arange(2), np.linspace(0.01, 0.16, 16)
    given = {"hotloop": hotloop, "jax": jax, "logits": np.eye(2), "labels": np.arange(2)}
    given |= {"hidden": torch.eye(2, requires_grad=True), "weight": torch.eye(2), "targets": pair}
    given |= {"ids": pair, "offsets": torch.arange(3), "vectors": np.eye(20), "queries": np.eye(20)}
    given |= {"features": torch.eye(2), "receivers": pair, "senders": pair, "nodes": 2}
    given |= {"indptr": [0, 1], "indices": [0], "values": np.ones((2, 1)), "rhs": np.ones((2, 1))}
    given |= {"decay": lambda t, a, tau: a * np.exp(-t / tau), "times": times, "scan": 1 / times}
    jobs = re.findall(r"(?m)^\| \[.* \| `([^`]*)` \|$", (ROOT / "README.md").read_text())
    results = [eval(job, given) for job in jobs]
    assert len(results) == 8
    assert given["hidden"].grad.any()


@pytest.mark.torch
def test_the_manuals_program_saves_and_loads_a_checkpoint(tmp_path):
    page = (ROOT / "docs/distributed.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    training, saving = (block for block in blocks if "torch.distributed" in block)
    *start, last = training.splitlines()
    (tmp_path / "train.py").write_text("\n".join([*start, saving, last]))
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [sys.executable, *launcher, "--nproc-per-node=2", "train.py"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        check=True,
        timeout=600,
    )
    assert len(list(tmp_path.glob("saved/*.distcp"))) == 2


def test_the_commit_hooks_use_the_pinned_linters():
    pinned = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["lint"]
    used = re.findall(r"[\w-]+==[\d.]+", (ROOT / ".pre-commit-config.yaml").read_text())
    assert used
    assert set(used) <= set(pinned)


@pytest.mark.torch
def test_the_public_names_are_those_listed():
    page = (ROOT / "docs/api.md").read_text().partition("## C++")[0]
    listed = dict(re.findall(r"^\| `(hotloop[.\w]*)` \| (.*) \|$", page, re.MULTILINE))
    found = {module.name for module in pkgutil.walk_packages(hotloop.__path__, "hotloop.")}
    assert {"hotloop"} | {n for n in found if not re.search(r"\.(_|cli)", n)} == set(listed)
    for name, names in listed.items():
        assert set(importlib.import_module(name).__all__) == set(re.findall(r"`(\w+)`", names))


def declared_in_headers():
    """By namespace: what starts in a line's first column, outside `detail`."""
    found = defaultdict(set)
    for header in (ROOT / "include/hotloop").rglob("*.h*"):
        text = re.sub(
            r"(?ms)^namespace ([\w:]*detail) \{.*?^\}  // namespace \1", "", header.read_text()
        )
        if header.is_relative_to(ROOT / "include/hotloop/detail"):
            continue
        space = re.search(r"(?m)^namespace (.*) \{", text)
        for names in re.findall(
            r"(?m)^(?:(?:struct|class|enum class|using) (\w+) |using \w+::(\w+);"
            r"|inline constexpr \S+ (\w+) =|\w[\w:<>*&, ]* (\w+)\()",
            text,
        ):
            found[space[1] if space else "C"].add("".join(names))
    return found


def test_the_public_cpp_names_are_those_listed():
    page = (ROOT / "docs/api.md").read_text().partition("## C++")[2]
    rows = re.findall(r"^\| `?([\w:]+)`? \| `.* \| (.*) \|$", page, re.MULTILINE)
    listed = {space: set(re.findall(r"`(\w+)`", names)) for space, names in rows}
    assert listed == declared_in_headers()


def test_the_installed_package_carries_its_types():
    folder = Path(hotloop.__file__).parent
    assert (folder / "py.typed").exists()
    stub = set(
        re.findall(r"(?m)^(?:def |class |(?=\w+: int))(\w+)", (folder / "_core.pyi").read_text())
    )
    assert stub == {name for name in vars(hotloop._core) if not name.startswith("_")}
