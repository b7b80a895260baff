"""Tells which module is calling. The few fixes that may ask are listed in pyproject.toml, with the reason."""

from __future__ import annotations

import sys


def calling_module(*skipped: str) -> str:
    """The nearest caller outside this package and outside the modules whose names start with `skipped`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("hf_anydevice.", *skipped)):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))
