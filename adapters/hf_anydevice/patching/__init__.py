"""What a fix is, and how it is applied, reported and undone. Imports no library that it patches."""

from .fix import Fix, NotNeeded, fix
from .patcher import Original, Patcher
from .probes import calling_frame, is_older, mentions
from .registry import FixStatus, Registry, State

__all__ = [
    "Fix",
    "FixStatus",
    "NotNeeded",
    "Original",
    "Patcher",
    "Registry",
    "State",
    "calling_frame",
    "fix",
    "is_older",
    "mentions",
]
