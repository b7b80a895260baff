"""What a check has to say."""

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
    # To be typed in this order. They hold no path or value of the user's, so they need no quoting or hiding.
    commands: tuple[str, ...] = ()


def ok(check: str, message: str) -> Finding:
    return Finding("ok", check, message)


def warning(check: str, message: str, *commands: str) -> Finding:
    return Finding("warning", check, message, commands)


def problem(check: str, message: str, *commands: str) -> Finding:
    return Finding("problem", check, message, commands)
