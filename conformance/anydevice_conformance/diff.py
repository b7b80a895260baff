"""What changed between two results. A test that is gone, or no longer runs, never counts as a pass."""

from __future__ import annotations

from dataclasses import dataclass, field

from .results import FAILING, Result, Status, Test


@dataclass
class Difference:
    new_failures: list[Test] = field(default_factory=list)
    new_passes: list[Test] = field(default_factory=list)
    removed: list[Test] = field(default_factory=list)
    no_longer_run: list[Test] = field(default_factory=list)
    added: list[Test] = field(default_factory=list)


def compare(before: Result, after: Result) -> Difference:
    earlier = {test.id: test for test in before.tests}
    difference = Difference()
    for test in after.tests:
        old = earlier.pop(test.id, None)
        was, now = old.judged.counted if old else None, test.judged.counted
        if now in FAILING:
            if was not in FAILING:
                difference.new_failures.append(test)
        elif old is None:
            difference.added.append(test)
        elif now is Status.PASS:
            if was is not Status.PASS:
                difference.new_passes.append(test)
        elif was is Status.PASS or was in FAILING:
            difference.no_longer_run.append(test)
    difference.removed += earlier.values()
    return difference
