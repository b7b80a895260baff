"""Who is calling."""

from __future__ import annotations

import sys
from types import FrameType


def calling_frame(*skipped: str) -> FrameType:
    """The nearest caller outside this package and outside the modules whose names start with `skipped`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("hf_anydevice.", *skipped)):
        frame = frame.f_back
    return frame
