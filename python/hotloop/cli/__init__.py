"""The `hotloop` command. Each subcommand's module has `run`, and `register` if it has arguments.

A module imports what its extra supplies only once it runs, so that --help needs no extra.
"""

import argparse
import signal
import sys
from collections.abc import Sequence

from hotloop.cli import demo, harmonize, info, match, outages, recolor, solve, streams

# Each subcommand, the extra that it needs, and what it does.
_COMMANDS = (
    (demo, "demo", "do five real jobs and check the answers"),
    (info, None, "say what was built and what was found"),
    (solve, "cli", "solve sparse systems from files"),
    (outages, "grid", "study the outages of a power grid"),
    (match, "cli", "rebuild a picture from another's patches"),
    (recolor, "cli", "give a picture another's colours"),
    (harmonize, "harmonize", "paint an object into a painting"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    with streams.guarding_streams() as stdout:
        try:
            try:
                options = _parser().parse_args(arguments)
            finally:  # --help prints, and then exits from within the parser.
                stdout.raise_failure()
            status = int(options.run(options))
            stdout.raise_failure()
            return status
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except ModuleNotFoundError as error:
            remedy = f"install hotloop with its [{options.extra}] extra"
            print(f"hotloop: this needs the module {error.name}: {remedy}", file=sys.stderr)
        except (ValueError, RuntimeError, MemoryError, OSError) as error:
            print(f"hotloop: {error}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hotloop", description="Fast, checked inner loops for GPUs and CPUs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module, extra, summary in _COMMANDS:
        command = commands.add_parser(module.__name__.rpartition(".")[2], help=summary)
        command.set_defaults(run=module.run, extra=extra)
        if hasattr(module, "register"):
            module.register(command)
        if module is not info:
            command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if any)")
    return parser
