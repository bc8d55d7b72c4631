"""`hotloop demo`: runs the modules of hotloop.examples and tabulates their reports."""

import argparse
import importlib

import hotloop

_EXAMPLES = ("bigram", "power_flow", "inverse_kinematics", "stereo")


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    try:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        examples = [importlib.import_module(f"hotloop.examples.{name}") for name in _EXAMPLES]
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"the demo needs the module {error.name}: install hotloop with its [demo] extra"
        ) from None

    info = hotloop.info()
    device = options.device or (f"cuda:{info.gpus[0].index}" if info.gpus else "cpu")
    hotloop.to_device([0], device)  # Refuses a bad device, and starts CUDA outside the timings.

    console = Console(markup=False, highlight=False)
    table = Table("job", "device", "size", "time", "check", "", box=box.SIMPLE_HEAD, pad_edge=False)
    passed = True
    for name, example in zip(_EXAMPLES, examples, strict=True):
        with console.status(name.replace("_", " ")):
            report = example.run(device)
        time = (
            f"{report.seconds:.2f} s" if report.seconds >= 1 else f"{report.seconds * 1e3:.1f} ms"
        )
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
    console.print(f"Each job is a short module in {examples[0].__package__}.")
    return 0 if passed else 1
