"""How the package speaks to the user."""

from __future__ import annotations

import logging
import sys

# Not `warnings`: under `-W error` a notice would stop the import or the step that it is about.
_logger = logging.getLogger("hf_anydevice")
_said: set[str] = set()


class UsageError(ValueError):
    """A wrong name or value. Its text says what would be right, and is shown without a traceback."""


class NeedsNvidia(RuntimeError, AssertionError):
    """It has both types, because code that tries CUDA catches one or the other."""


def warn(message: str) -> None:
    _logger.warning("hf-anydevice: %s", message)


def was_said(message: str) -> bool:
    return message in _said


def warn_once(message: str) -> None:
    if not was_said(message):
        _said.add(message)
        warn(message)


def add_note(error: BaseException, message: str) -> None:
    """The error keeps its type and text. Python 3.10 prints no notes, so there it is a warning."""
    note = f"hf-anydevice: {message}"
    vars(error).setdefault("__notes__", []).append(note)
    if sys.version_info < (3, 11):
        _logger.warning(note)
