"""Sums up a result. Each test is in one group, and counts once with the fixes off and once with them on."""

from __future__ import annotations

import collections
import enum
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .results import FAILING, STOCK_ONLY_SUITE, Mode, Status, Test, Verdict

DEVICE_MODES: tuple[Mode, ...] = ("stock", "patched")
_LONGEST_CAUSE = 120
_ASSERTIONS = ("AssertionError", "assert ", "Failed")


class Standing(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    EXCUSED = "excused"
    NOT_RUN = "not run"


class Group(str, enum.Enum):
    ON_CPU = "pass on the CPU"
    ON_DEVICE = "need a device"
    NEITHER = "neither pass on the CPU nor need a device"


class Place(NamedTuple):
    standing: Standing
    # The cause of a failure, or the reason for an excuse or for not running.
    why: str = ""


def group_of(test: Test) -> Group:
    if test.cpu.counted is Status.PASS:
        return Group.ON_CPU
    is_for_devices = test.cpu.counted is Status.SKIP or test.suite == STOCK_ONLY_SUITE
    skips_everywhere = test.stock.status is test.judged.status is Status.SKIP
    return Group.ON_DEVICE if is_for_devices and not skips_everywhere else Group.NEITHER


def place_of(test: Test, mode: Mode) -> Place:
    outcome = getattr(test, mode)
    if outcome.counted is Status.PASS:
        return Place(Standing.PASSED)
    if mode == "patched" and test.suite == STOCK_ONLY_SUITE:
        return Place(
            Standing.EXCUSED,
            "The suite describes the device's own runtime, so it runs only with the fixes off.",
        )
    if outcome.counted is Status.NOT_RUN:
        return Place(
            Standing.NOT_RUN,
            "It needs the network." if outcome.status in FAILING else "The run stopped first.",
        )
    if outcome.counted is Status.SKIP:
        return Place(
            Standing.EXCUSED, f"Skipped: {_first_line(outcome.message) or 'the test gives no reason'}"
        )
    if test.known and test.verdict is Verdict.NOT_APPLICABLE:
        return Place(Standing.EXCUSED, test.known.reason)
    cause = re.sub(r"0x[0-9a-f]+|(?<![A-Za-z_\d])\d[\d.,]*(e[-+]?\d+)?", "N", _first_line(outcome.message))
    if cause.startswith(_ASSERTIONS):  # its words say little, and are the same for many faults
        cause = f"A wrong result ({', '.join(test.mended_by) or f'{test.suite}: {test.feature}'})"
    return Place(Standing.FAILED, cause or str(outcome.status))


def _first_line(message: str) -> str:
    # Some errors start on the line after their type.
    line = re.sub(r"\A(\w+:)\s+", r"\1 ", message.strip()).partition("\n")[0]
    return line if len(line) <= _LONGEST_CAUSE else f"{line[: _LONGEST_CAUSE - 1]}…"


@dataclass(frozen=True)
class Tally:
    """One group of tests in one mode."""

    places: collections.Counter[Place]

    def count(self, standing: Standing) -> int:
        return sum(count for _, count in self.reasons(standing))

    def reasons(self, standing: Standing) -> list[tuple[str, int]]:
        """The commonest first."""
        return [
            (place.why, count) for place, count in self.places.most_common() if place.standing is standing
        ]

    @property
    def figures(self) -> list[int]:
        """Each standing's count, which add up to the group's size, and then the number of causes."""
        return [*map(self.count, Standing), len(self.reasons(Standing.FAILED))]


@dataclass(frozen=True)
class Total:
    group: Group
    size: int
    tallies: dict[Mode, Tally]
    mended: int

    @property
    def title(self) -> str:
        return f"Tests that {self.group.value}: {self.size:,}"


HEADINGS = (*(standing.value for standing in Standing), "causes")


def totals(tests: Iterable[Test]) -> list[Total]:
    """For each group that has tests. Those of the last say nothing of the device, and get no tallies."""
    groups: dict[Group, list[Test]] = {group: [] for group in Group}
    for test in tests:
        groups[group_of(test)].append(test)
    return [_total(group, members) for group, members in groups.items() if members]


def _total(group: Group, tests: Sequence[Test]) -> Total:
    modes = () if group is Group.NEITHER else DEVICE_MODES
    tallies = {mode: Tally(collections.Counter(place_of(test, mode) for test in tests)) for mode in modes}
    return Total(group, len(tests), tallies, sum(test.verdict is Verdict.MENDED for test in tests))
