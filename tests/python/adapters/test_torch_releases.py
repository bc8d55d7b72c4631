"""What differs between PyTorch's releases. `make test-oldest-torch` tests the oldest."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch

ROOT = Path(__file__).parents[3]


def test_the_declared_minimum_is_the_one_that_is_tested_and_enforced(torch, monkeypatch):
    from hotloop.torch import _common

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tested = re.search(r"(?m)^OLDEST_TORCH := (.*)\.0$", (ROOT / "Makefile").read_text())[1]
    assert project["optional-dependencies"]["torch"] == [f"torch>={tested}"]
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.3.1+cpu"))
    with pytest.raises(ImportError, match=rf"needs PyTorch {tested} or later, but found 2\.3\.1"):
        runpy.run_path(_common.__file__)


def test_the_mixed_product_is_known_from_its_first_release_on(torch):
    from hotloop.torch._head import products

    assert (torch.__version__ >= "2.8.0a0") == products._HAS_MIXED_PRODUCT


def test_a_gpu_without_the_mixed_product_gives_the_same_gradient(torch, device, monkeypatch):
    from hotloop.torch import linear_cross_entropy
    from hotloop.torch._head import products

    hidden, head = (torch.randn(rows, 8, device=device).bfloat16() for rows in (30, 50))
    targets = torch.randint(50, (30,), device=device)

    def gradient():
        value = linear_cross_entropy(hidden, head.requires_grad_(), targets, memory_budget=2000)
        return torch.autograd.grad(value, head)

    expected = gradient()
    monkeypatch.setattr(products, "_HAS_MIXED_PRODUCT", False)
    monkeypatch.setattr(torch, "addmm", None)
    torch.testing.assert_close(gradient(), expected)
