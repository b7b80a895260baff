"""What a fix is, and how it is applied, reported and undone. Imports no library that it patches."""

from .evidence import absent_before, is_older, mended_for, mended_in
from .fix import Fix, NotNeeded, fix
from .frames import calling_frame
from .patcher import Patcher
from .registry import FixStatus, Registry, State
from .stand_in import Original

__all__ = [
    "Fix",
    "FixStatus",
    "NotNeeded",
    "Original",
    "Patcher",
    "Registry",
    "State",
    "absent_before",
    "calling_frame",
    "fix",
    "is_older",
    "mended_for",
    "mended_in",
]
