"""Shows progress as bars on a terminal, and as an occasional line in a log."""

from __future__ import annotations

import math
import threading
import time

from rich import progress
from rich.console import Console

from .catalogue import Part
from .schedule import Lane

_SECONDS_BETWEEN_LINES = 30


class LiveProgress:
    def __init__(self, console: Console, deadline: float) -> None:
        self._console, self._deadline = console, deadline
        self._bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=4,
        )
        self._heading = self._bars.add_task("Running", total=None)
        self._tasks: dict[str, progress.TaskID] = {}
        self._done: set[str] = set()
        self._last_line = time.monotonic()
        self._lock = threading.Lock()

    def __enter__(self) -> LiveProgress:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def __call__(self, lane: Lane, part: Part, done: int, total: int) -> None:
        name = f"{part.name} on {lane.name}"
        with self._lock:
            if name in self._done:
                return
            if name not in self._tasks:
                self._tasks[name] = self._bars.add_task(name)
            self._bars.update(self._tasks[name], completed=done, total=total, visible=done < total)
            ran, left = sum(task.completed for task in self._bars.tasks[1:]), self._time_left()
            self._bars.update(self._heading, completed=ran, description=f"Running{left}")
            is_due = (
                not self._console.is_terminal and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES
            )
            if done == total:
                self._done.add(name)
            if done == total or is_due:
                self._last_line = time.monotonic()
                self._console.print(f"{name}: ran {done} of {total}{left}")

    def _time_left(self) -> str:
        if math.isinf(self._deadline):
            return ""
        return f" (at most {max(1, math.ceil((self._deadline - time.monotonic()) / 60))} min left)"
