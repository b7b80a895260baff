"""Finds the fix that mends a test, by running the test again with fixes taken out."""

from __future__ import annotations

from collections.abc import Callable, Sequence


def find_fix(
    applied: Sequence[str], likely: Sequence[str], fails_without: Callable[[tuple[str, ...]], bool]
) -> str | None:
    """A fix without which the test fails. None if there is none, as when either of two would do."""
    for name in likely:
        if name in applied and fails_without((name,)):
            return name
    suspects = tuple(name for name in applied if name not in likely)
    while len(suspects) > 1:
        half = len(suspects) // 2
        suspects = suspects[:half] if fails_without(suspects[:half]) else suspects[half:]
    return suspects[0] if suspects and fails_without(suspects) else None
