"""`hotloop demo`: runs the jobs in this folder, and tabulates their reports."""

import argparse
import importlib

import hotloop
from hotloop._files.signals import unwinding_on_signals
from hotloop.cli import common

_JOBS = ("bigram", "power_flow", "spots", "inverse_kinematics", "stereo")


def run(options: argparse.Namespace) -> int:
    from rich import box
    from rich.table import Table

    from hotloop.cli.progress import plain_console, showing

    jobs = [importlib.import_module(f"{__name__}.{name}") for name in _JOBS]

    info, device = hotloop.info(), common.open_device(options)
    console = plain_console()
    table = Table("job", "device", "size", "time", "check", "", box=box.SIMPLE_HEAD, pad_edge=False)
    passed = True
    for name, job in zip(_JOBS, jobs, strict=True):
        # This spinner is ASCII, which any terminal can show.
        spinner = console.status(name.replace("_", " "), spinner="line")
        # A job may be compiling, in a temporary folder that a signal must not leave behind.
        with showing(spinner), unwinding_on_signals():
            report = job.run(device)
        time = common.duration(report.seconds)
        verdict = "ok" if report.passed else "FAILED"
        table.add_row(report.job, report.device, report.size, time, report.check, verdict)
        passed = passed and report.passed
    for column in (1, 3, 5):
        table.columns[column].no_wrap = True

    console.print(table)
    for gpu in info.gpus:
        console.print(f"cuda:{gpu.index} is {gpu.name}.")
    if not info.gpus:
        console.print(f"No GPU: {info.why_no_gpu}.")
    console.print(f"Each job is a short module in {__name__}.")
    return 0 if passed else 1
