"""A column is one device on one set of versions, however many runs it took."""

from __future__ import annotations

import collections
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from .. import totals
from ..results import STOCK_ONLY_SUITE, UNEXPECTED, Device, Environment, Mode, Result, Status, Test


@dataclass
class Column:
    device: Device
    environment: Environment
    runs: list[Result] = field(default_factory=list)
    tests: dict[str, Test] = field(default_factory=dict)

    @property
    def release_line(self) -> str:
        packages = self.environment.packages
        return ", ".join(
            f"{name} {packages[name]}" for name in ("transformers", "accelerate") if name in packages
        )

    @property
    def notes(self) -> list[str]:
        notes = [note for run in self.runs for note in run.notes]
        if not self.runs[-1].finished:
            notes.append("The latest run was interrupted.")
        if len(self.runs) > 1:
            notes.append(f"From {len(self.runs)} runs; each test shows its latest outcome.")
        return list(dict.fromkeys(notes))

    @property
    def command(self) -> str:
        """To be followed by `--test`."""
        variable = f"HF_ANYDEVICE_DEVICE={shlex.quote(self.device.chosen)} " if self.device.chosen else ""
        simulate = f" --simulate {shlex.quote(self.device.profile)}" if self.device.profile else ""
        return f"{variable}hf-anydevice conformance run{simulate}"

    @property
    def score(self) -> totals.Score:
        return totals.score(self.tests.values())

    @property
    def unexpected(self) -> int:
        return sum(test.verdict in UNEXPECTED for test in self.tests.values())

    def counts(self, mode: Mode) -> collections.Counter[Status]:
        compared = (test for test in self.tests.values() if test.suite != STOCK_ONLY_SUITE)
        return collections.Counter(getattr(test, mode).status for test in compared)


def merge(results: Iterable[Result]) -> list[Column]:
    columns: dict[bytes, Column] = {}
    for result in sorted(results, key=lambda result: result.started):
        key = msgspec.json.encode([result.device, result.environment], order="sorted")
        column = columns.setdefault(key, Column(result.device, result.environment))
        if result in column.runs:
            continue
        column.runs.append(result)
        for test in result.tests:
            # An interrupted run must not wipe out what an earlier one found.
            if test.judged.status is not Status.NOT_RUN or test.id not in column.tests:
                column.tests[test.id] = test
    newest_line_first = sorted(columns.values(), key=lambda column: column.release_line, reverse=True)
    return sorted(newest_line_first, key=lambda column: (column.device.name, column.device.kind))
