"""Fixtures that run a test on every kind of array that is available here."""

import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit
from urllib.request import getproxies

import numpy as np
import pytest

import hotloop


@dataclass(frozen=True)
class Kind:
    """`kind(array)` copies a NumPy array into this framework, on this device."""

    convert: Callable
    on_gpu: bool

    def __call__(self, values, dtype=None):
        return self.convert(np.array(values, dtype))

    def owns(self, array):
        model = self(np.zeros(1))
        return type(array) is type(model) and str(array.device) == str(model.device)


def need_gpu():
    if not hotloop.info().gpus:
        pytest.skip(f"no GPU: {hotloop.info().why_no_gpu}")


@pytest.fixture
def gpu():
    need_gpu()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        need_gpu()
    return request.param


@pytest.fixture(
    params=[
        "numpy",
        "hotloop-cuda",
        "cupy-cuda",
        pytest.param("torch-cpu", marks=pytest.mark.torch),
        pytest.param("torch-cuda", marks=pytest.mark.torch),
    ]
)
def kind(request):
    framework, _, device = request.param.partition("-")
    if device == "cuda":
        need_gpu()
    if framework == "torch":
        import torch

        return Kind(lambda array: torch.tensor(array, device=device), device == "cuda")
    if framework == "cupy":
        return Kind(pytest.importorskip("cupy").asarray, True)
    return Kind(hotloop.to_device, True) if framework == "hotloop" else Kind(np.array, False)


@pytest.fixture
def call(device):
    """Calls a function with its NumPy arguments on the device, and brings the result back."""

    def there(value):
        return hotloop.to_device(value, device) if isinstance(value, np.ndarray) else value

    def run(function, *arguments, **options):
        result = function(
            *map(there, arguments), **{name: there(value) for name, value in options.items()}
        )
        if isinstance(result, hotloop.match.Result):
            return hotloop.to_host(result.field), hotloop.to_host(result.score)
        return hotloop.to_host(result)

    return run


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def random():
    return np.random.default_rng(0)


def hub_is_reachable():
    """The hub's own client would try again for a minute or more."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return False
    address = urlsplit(getproxies().get("https", constants.ENDPOINT))
    port = address.port or (443 if address.scheme == "https" else 80)
    try:
        socket.create_connection((address.hostname, port), timeout=3).close()
    except OSError:
        return False
    return True


@pytest.fixture(scope="session")
def distilgpt2():
    """The name of a small language model, which is by now in the cache."""
    transformers, name = (
        pytest.importorskip("transformers", minversion="5"),
        "distilbert/distilgpt2",
    )
    is_offline = not hub_is_reachable()
    try:
        for part in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            part.from_pretrained(name, local_files_only=is_offline)
    except OSError:
        pytest.skip(f"{name} is not cached, and could not be downloaded")
    with pytest.MonkeyPatch.context() as patch:
        if is_offline:
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield name


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOTLOOP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def no_unreported_errors():
    yield
    hotloop.synchronize()


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"{count} x {reason}")
