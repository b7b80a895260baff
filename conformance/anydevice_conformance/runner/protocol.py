"""What the runner and a worker say to each other, one JSON object a line."""

from __future__ import annotations

import msgspec

from ..results import Outcome


class Request(msgspec.Struct):
    test: str
    seconds: float
    # pytest keeps the fixtures that the next test shares, so it must be told which that is.
    next_test: str | None = None
    # Run with these fixes taken out.
    without: tuple[str, ...] = ()


class Case(msgspec.Struct):
    id: str
    feature: str


class Collected(msgspec.Struct, tag=True):
    cases: list[Case]
    # Files that failed to import, or skipped themselves.
    files: dict[str, Outcome]


class Refused(msgspec.Struct, tag=True):
    reason: str


class Ran(msgspec.Struct, tag=True):
    outcome: Outcome
    # The fixes that are applied now, and those of them that the test's markers name.
    applied: tuple[str, ...] = ()
    marked: tuple[str, ...] = ()
    # For each fix that could not be applied, why.
    failed: dict[str, str] = {}


Reply = Collected | Refused | Ran
