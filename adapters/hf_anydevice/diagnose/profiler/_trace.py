"""The end of the run as a timeline, in the Trace Event format that Perfetto opens."""

from __future__ import annotations

import collections
import os
from time import perf_counter
from typing import Any

MAX_EVENTS = 200_000


class Trace:
    def __init__(self) -> None:
        self._origin = perf_counter()
        self._events: collections.deque[tuple[str, str, float, float]] = collections.deque(maxlen=MAX_EVENTS)

    def span(self, name: str, started: float, seconds: float) -> None:
        self._events.append(("X", name, started, seconds))

    def mark(self, name: str) -> None:
        self._events.append(("i", name, perf_counter(), 0))

    def level(self, name: str, size: int) -> None:
        self._events.append(("C", name, perf_counter(), size))

    def document(self) -> dict[str, Any]:
        events = []
        process = os.getpid()
        for phase, name, time, value in sorted(self._events, key=lambda event: event[2]):
            since_start = _microseconds(time - self._origin)
            event = {"ph": phase, "name": name, "ts": since_start, "pid": process, "tid": 0}
            if phase == "X":
                event["dur"] = _microseconds(value)
            elif phase == "C":
                event["args"] = {"bytes": value}
            events.append(event)
        return {"traceEvents": events, "displayTimeUnit": "ms"}


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 3)
