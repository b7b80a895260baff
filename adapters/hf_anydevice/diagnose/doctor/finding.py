"""One thing that a check found, with the commands that put it right."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# Only a problem changes the exit status. A warning is about something that works, but could work better.
Level = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    level: Level
    check: str
    message: str
    # The user types these in order. They are shown unchanged, so they must hold nothing private.
    commands: tuple[str, ...] = ()


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def warning(check: str, message: str, *commands: str) -> Finding:
    return Finding("warning", check, message, commands)


def problem(check: str, message: str, *commands: str) -> Finding:
    return Finding("problem", check, message, commands)
