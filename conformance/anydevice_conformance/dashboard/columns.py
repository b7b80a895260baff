"""A column is one run, named by what sets it apart from the others."""

from __future__ import annotations

import collections
import hashlib
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timezone

import msgspec

from ..results import UNEXPECTED, Decoding, Device, Environment, Kind, Result, Rungs, Status, Test

_MAKERS = {"mlu": "Cambricon", "mps": "Apple", "ocl": "OpenCL", "rocm": "AMD", "vulkan": "Vulkan"}
_KINDS = (Kind.HARDWARE, Kind.SOFTWARE, Kind.SIMULATED)
_MAIN_RELEASES = ("transformers", "torch", "accelerate")
_ABSENT_ERRATA = ("absent", "not reported for such machines")


@dataclass
class Column:
    device: Device
    environment: Environment
    # It stays the same when other results are added, so that links to the page keep their meaning.
    id: str
    runs: list[Result] = field(default_factory=list)
    tests: dict[str, Test] = field(default_factory=dict)
    # The facts that tell it from other columns of the same title and kind.
    apart: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        maker = _MAKERS.get(self.device.backend, self.device.backend)
        chip = self.device.description.removesuffix(" (simulated)")
        return chip if maker.lower() in chip.lower() else f"{maker} {chip}".strip()

    @property
    def label(self) -> str:
        return f"{self.title} ({', '.join([self.device.kind.label, *self.apart])})"

    @property
    def system(self) -> str:
        return re.sub(r"^Darwin (\S+) .*", r"macOS \1", self.environment.system)

    @property
    def releases(self) -> dict[str, str]:
        packages = self.environment.packages
        main = {name: packages[name] for name in _MAIN_RELEASES if name in packages}
        return main | packages | {"python": self.environment.python}

    @property
    def summary(self) -> str:
        main = [f"{name} {version}" for name, version in self.releases.items() if name in _MAIN_RELEASES]
        return ", ".join(dict.fromkeys([self.system, *main, *self.apart]))

    @property
    def facts(self) -> dict[str, str]:
        """In the order in which they would interest a visitor."""
        started = self.runs[0].started.astimezone(timezone.utc)
        return {
            "profile": self.device.name,
            "system": self.system,
            **{f"release of {name}": f"{name} {version}" for name, version in self.releases.items()},
            "day": f"{started:%Y-%m-%d}",
            "time": f"{started:%H:%M} UTC",
            "id": self.id,
        }

    @property
    def is_finished(self) -> bool:
        return self.runs[-1].finished

    @property
    def notes(self) -> list[str]:
        notes = [note for run in self.runs for note in run.notes]
        if len(self.runs) > 1:
            notes.append(f"From {len(self.runs)} runs; each test shows its latest outcome.")
        return list(dict.fromkeys(notes))

    @property
    def errata(self) -> dict[str, str]:
        return {name: state for run in self.runs for name, state in (run.errata or {}).items()}

    @property
    def present_errata(self) -> dict[str, str]:
        return {name: state for name, state in self.errata.items() if state not in _ABSENT_ERRATA}

    @property
    def kernels(self) -> dict[str, Rungs]:
        return {name: rungs for run in self.runs for name, rungs in (run.kernels or {}).items()}

    @property
    def decoding(self) -> Decoding | None:
        """Any other time is the host's, and would be taken for the device's."""
        measured = [run.decoding for run in self.runs if run.decoding]
        return measured[-1] if measured and self.device.kind is Kind.HARDWARE else None

    @property
    def command(self) -> str:
        """To be followed by `--test`."""
        variable = f"HF_ANYDEVICE_DEVICE={shlex.quote(self.device.chosen)} " if self.device.chosen else ""
        simulate = f" --simulate {shlex.quote(self.device.profile)}" if self.device.profile else ""
        return f"{variable}hf-anydevice conformance run{simulate}"

    @property
    def unexpected(self) -> int:
        return sum(test.verdict in UNEXPECTED for test in self.tests.values())


def columns_of(results: Iterable[Result], from_one_machine: bool = False) -> list[Column]:
    """Hardware comes first, and of one device the newest releases.

    Runs that differ only in their time are joined if they are known to be of one device. Two owners' cards of
    one model are not: the later result would hide the earlier one's failures.
    """
    columns: dict[str, Column] = {}
    for result in sorted(results, key=lambda result: (result.started, result.finished)):
        is_joined = from_one_machine or result.device.kind is Kind.SIMULATED
        identity = [result.device, result.environment, None if is_joined else result.started]
        key = hashlib.sha256(msgspec.json.encode(identity, order="sorted")).hexdigest()[:8]
        column = columns.setdefault(key, Column(result.device, result.environment, key))
        if result in column.runs:
            continue
        column.runs.append(result)
        for test in result.tests:
            # An interrupted run must not wipe out what an earlier one found.
            if test.judged.status is not Status.NOT_RUN or test.id not in column.tests:
                column.tests[test.id] = test
    alike = collections.defaultdict(list)
    for column in columns.values():
        alike[column.title, column.device.kind].append(column)
    for peers in alike.values():
        _tell_apart(peers)
    newest_first = sorted(columns.values(), key=_newness, reverse=True)
    return sorted(newest_first, key=lambda column: (_KINDS.index(column.device.kind), column.title))


def _tell_apart(peers: Sequence[Column]) -> None:
    """By the first fact in which they differ, and then in the same way those that share it."""
    names = [name for column in peers for name in column.facts]
    for name in sorted(dict.fromkeys(names), key=("day", "time", "id").__contains__):
        by_fact = collections.defaultdict(list)
        for column in peers:
            by_fact[column.facts.get(name, f"no {name}")].append(column)
        if len(by_fact) > 1:
            for fact, alike in by_fact.items():
                for column in alike:
                    column.apart.append(fact)
                _tell_apart(alike)
            return


def _newness(column: Column) -> tuple[object, ...]:
    versions = [column.releases.get(name, "") for name in _MAIN_RELEASES]
    numbers = [[int(part) for part in re.findall(r"[0-9]{1,9}", version)] for version in versions]
    return numbers, column.is_finished, column.runs[-1].started
