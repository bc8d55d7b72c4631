"""Short, real jobs to read as how-tos. Each job has `run(device)`; `hotloop demo` runs four."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    job: str
    device: str
    size: str
    seconds: float  # The work itself, without reading the data or checking the answer.
    check: str
    passed: bool
