"""Cuts work that would be too large at once into slices."""

from __future__ import annotations

from collections.abc import Iterator


def slices(length: int, step: int) -> Iterator[slice]:
    """Consecutive slices of at most `step` items that cover `length` items."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def rows_within(budget: int, per_row: int, multiple: int = 1) -> int:
    """How many rows of `per_row` items fit in `budget` items, in whole multiples, and at least one such."""
    return max(1, budget // max(1, per_row) // multiple) * multiple
