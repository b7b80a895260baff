"""One named repair of one gap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .patcher import Patcher

if TYPE_CHECKING:
    from ..backends import Backend

# The module is `Any` because its names differ from one release of a library to the next.
Repair = Callable[[Any, "Backend", Patcher], None]


class NotNeeded(Exception):
    """Raised by a repair that finds no gap. Its text is the reason that `status()` gives."""


@dataclass(frozen=True)
class Fix:
    name: str
    # `repair` is called once with each of these modules, when it has been imported.
    # `transformers.models.*` stands for each module below that package; only this depth is understood.
    waits_for: tuple[str, ...]
    repair: Repair
    # The rest is for people. Whether a fix is needed is decided by `repair` alone.
    symptom: str
    devices: str
    versions: str
    upstream: str


def fix(
    name: str, *waits_for: str, symptom: str, devices: str, versions: str, upstream: str
) -> Callable[[Repair], Fix]:
    return lambda repair: Fix(name, waits_for, repair, symptom, devices, versions, upstream)
