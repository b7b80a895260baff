"""A column is one device on one set of versions, however many runs it took."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from .. import totals
from ..results import UNEXPECTED, Device, Environment, Result, Status, Test

_RELEASES = ("transformers", "accelerate", "torch")
_MAKERS = {
    "mlu": "Cambricon",
    "mps": "Apple Mac MacBook macOS Metal M1 M2 M3 M4 M5",
    "ocl": "OpenCL",
    "rocm": "AMD Radeon Instinct HIP",
}


@dataclass
class Column:
    device: Device
    environment: Environment
    runs: list[Result] = field(default_factory=list)
    tests: dict[str, Test] = field(default_factory=dict)

    @property
    def release_line(self) -> str:
        packages = self.environment.packages
        return ", ".join(f"{name} {packages[name]}" for name in _RELEASES if name in packages)

    @property
    def torch(self) -> str:
        return ".".join(self.environment.packages.get("torch", "unknown").split(".")[:2])

    @property
    def words(self) -> list[str]:
        """What a visitor may call the device. The first is its maker."""
        return [*_MAKERS.get(self.device.backend, "").split(), self.device.backend]

    @property
    def title(self) -> str:
        return f"{self.words[0]} {self.device.name}" if self.device.backend in _MAKERS else self.device.name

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
    def totals(self) -> list[totals.Total]:
        return totals.totals(self.tests.values())

    @property
    def unexpected(self) -> int:
        return sum(test.verdict in UNEXPECTED for test in self.tests.values())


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
