"""The figure that sums up a result."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from .results import Status, Test, Verdict

_LEFT_OUT = (Verdict.NOT_APPLICABLE, Verdict.SKIP)


class Score(NamedTuple):
    """Of the tests that pass on the CPU and apply to the device, how many pass on it."""

    applicable: int
    stock: int
    patched: int

    def __str__(self) -> str:
        if not self.applicable:
            return "No test both passes on the CPU and applies to the device."
        return (
            f"Of {self.applicable:,} that pass on the CPU and apply to the device, "
            f"stock passes {self._share(self.stock)} and patched {self._share(self.patched)}."
        )

    def _share(self, count: int) -> str:
        return f"{count:,} ({count * 1000 // self.applicable / 10:g}%)"  # rounded down: 100% means all


def score(tests: Iterable[Test]) -> Score:
    applicable = [test for test in tests if test.cpu.status is Status.PASS and test.verdict not in _LEFT_OUT]
    return Score(
        len(applicable),
        sum(test.stock.status is Status.PASS for test in applicable),
        sum(test.patched.status is Status.PASS for test in applicable),
    )
