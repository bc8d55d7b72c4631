"""What the subcommands share."""

import argparse
import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import hotloop

PICTURES = "PNG, JPEG, TIFF or WebP"


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def open_device(options: argparse.Namespace) -> str:
    """The chosen device. This refuses a bad one, and starts CUDA ahead of any timing."""
    device: str | None = options.device
    if device is None:
        gpus = hotloop.info().gpus
        device = f"cuda:{gpus[0].index}" if gpus else "cpu"
    hotloop.to_device([0], device)
    return device


def check_output(path: Path, inputs: Iterable[Path | None]) -> None:
    """Refuses, ahead of the work, an output that cannot be written or would replace an input."""
    if path.is_dir():
        raise ValueError("it is a folder")
    if path.exists() and not path.is_file():  # A pipe or a terminal is written in place.
        return
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise ValueError("its folder does not exist")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError("its folder cannot be written to")
    if path.exists() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise ValueError("it is also an input, and would be overwritten")


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"this needs the module {error.name}: install hotloop with its [{extra}] extra"
        ) from None


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
