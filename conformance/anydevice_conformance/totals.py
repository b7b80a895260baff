"""The one way to count a result, for the terminal and the dashboard. Each test counts under one word."""

from __future__ import annotations

import collections
import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from .results import FAILING, STOCK_ONLY_SUITE, Outcome, Status, Test, Verdict

_LONGEST_CAUSE = 120
_ASSERTIONS = ("AssertionError", "assert ", "Failed")


class Standing(str, enum.Enum):
    PASSED = "passed"
    MENDED = "mended"
    FAILED = "failed"
    EXCUSED = "excused"
    NOT_RUN = "not run"


MEANINGS = {
    Standing.PASSED: "works",
    Standing.MENDED: "needs hf-anydevice",
    Standing.FAILED: "even with it",
    Standing.EXCUSED: "left out",
    Standing.NOT_RUN: "not known",
}


class Group(str, enum.Enum):
    ON_CPU = "pass on the CPU"
    ON_DEVICE = "need a device"
    NEITHER = "do neither"


class Place(NamedTuple):
    standing: Standing
    # The cause of a failure, mended or not, or the reason for an excuse or for not running.
    why: str = ""


def group_of(test: Test) -> Group:
    if test.cpu.counted is Status.PASS:
        return Group.ON_CPU
    is_for_devices = test.cpu.counted is Status.SKIP or test.suite == STOCK_ONLY_SUITE
    skips_everywhere = test.stock.status is test.judged.status is Status.SKIP
    return Group.ON_DEVICE if is_for_devices and not skips_everywhere else Group.NEITHER


def place_of(test: Test) -> Place:
    outcome, verdict = test.judged, test.verdict
    if outcome.counted is Status.PASS:
        is_mended = test.stock.counted in FAILING
        return Place(Standing.MENDED, _cause(test, test.stock)) if is_mended else Place(Standing.PASSED)
    if verdict is Verdict.NOT_RUN:
        why = "It needs the network." if outcome.status in FAILING else "The run stopped first."
        return Place(Standing.NOT_RUN, why)
    if verdict is Verdict.SKIP:
        why = _first_line(outcome.message) or "the test gives no reason"
        return Place(Standing.EXCUSED, f"Skipped: {why}")
    if verdict is Verdict.UPSTREAM:
        return Place(Standing.EXCUSED, "It fails on the CPU too.")
    if test.known and verdict is Verdict.NOT_APPLICABLE:
        return Place(Standing.EXCUSED, test.known.reason)
    return Place(Standing.FAILED, _cause(test, outcome))


def _cause(test: Test, outcome: Outcome) -> str:
    cause = re.sub(r"0x[0-9a-f]+|(?<![A-Za-z_\d])\d[\d.,]*(e[-+]?\d+)?", "N", _first_line(outcome.message))
    if cause.startswith(_ASSERTIONS):  # its words say little, and are the same for many faults
        return f"A wrong result ({', '.join(test.mended_by) or f'{test.suite}: {test.feature}'})"
    return cause or str(outcome.status)


def _first_line(message: str) -> str:
    # Some errors start on the line after their type.
    line = re.sub(r"\A(\w+:)\s+", r"\1 ", message.strip()).partition("\n")[0]
    return line if len(line) <= _LONGEST_CAUSE else f"{line[: _LONGEST_CAUSE - 1]}…"


@dataclass(frozen=True)
class Tally:
    places: collections.Counter[Place]

    @property
    def size(self) -> int:
        return self.places.total()

    def count(self, standing: Standing) -> int:
        return sum(count for _, count in self.reasons(standing))

    def reasons(self, standing: Standing) -> list[tuple[str, int]]:
        """The commonest first."""
        return [
            (place.why, count) for place, count in self.places.most_common() if place.standing is standing
        ]

    @property
    def figures(self) -> list[int]:
        """Each standing's count. They add up to the size."""
        return [self.count(standing) for standing in Standing]


def tally(tests: Iterable[Test]) -> Tally:
    return Tally(collections.Counter(map(place_of, tests)))


def by_group(tests: Iterable[Test]) -> dict[Group, Tally]:
    """For each group that has tests."""
    groups: dict[Group, list[Test]] = {group: [] for group in Group}
    for test in tests:
        groups[group_of(test)].append(test)
    return {group: tally(members) for group, members in groups.items() if members}
