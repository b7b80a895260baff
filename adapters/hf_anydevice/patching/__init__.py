"""What a fix is, and how it is applied, reported and undone. Imports no library that it patches."""

from .._releases import is_older
from .evidence import NotNeeded, absent_before, mended_for, mended_in
from .fix import Condition, Fix, fix
from .patcher import Patcher
from .registry import FixStatus, Registry, State
from .wrapper import Original

__all__ = [
    "Condition",
    "Fix",
    "FixStatus",
    "NotNeeded",
    "Original",
    "Patcher",
    "Registry",
    "State",
    "absent_before",
    "fix",
    "is_older",
    "mended_for",
    "mended_in",
]
