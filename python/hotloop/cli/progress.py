"""Progress on stderr: a bar on a terminal, and an occasional line anywhere else."""

import sys
import time
from typing import Self

import rich.console
import rich.progress

_SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self) -> None:
        console = rich.console.Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        # No thread redraws the bar, since stderr is diverted while a picture is decoded.
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_interactive,
        )
        self._stage = ""
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, stage: str, done: float | None = None) -> None:
        """Says what is under way, and what fraction of it is done if that is known."""
        if self._bar.disable:
            if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                self.tell([stage if done is None else f"{stage}, {done:.0%}"])
            return
        if stage != self._stage:
            self._stage = stage
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(stage, total=None if done is None else 1)
        self._bar.update(self._bar.task_ids[0], completed=done, refresh=True)

    def tell(self, notes: list[str]) -> None:
        """Prints the notes, and empties the list."""
        for note in dict.fromkeys(notes):
            print(f"hotloop: {note}", file=sys.stderr)
        notes.clear()
