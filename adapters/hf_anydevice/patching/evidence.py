"""For a repair that finds out by itself, from the installed release, that it is not needed.

A name that upstream's code lacks is no evidence of a mend, since it may have moved. So a fix retires on a
known release or on a probe of behaviour, and otherwise stays on. Where the releases hold for the whole fix,
state them in `fix(releases=...)` instead.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._releases import has_reached, is_older

if TYPE_CHECKING:
    from ..backends import Backend


class NotNeeded(Exception):
    """Raised by a repair that finds no gap. Its text is the reason that `status()` gives."""


def absent_before(package: str, release: str) -> None:
    """The code that has the gap came with this release."""
    if is_older(package, release):
        raise NotNeeded(f"{package} has no such code before {release}")


def mended_in(package: str, release: str) -> None:
    """This release holds the mend."""
    if has_reached(package, release):
        raise NotNeeded(f"mended in {package} {release}")


def mended_for(backend: Backend, package: str, **releases: str) -> None:
    """Upstream adds devices to its lists one by one: these are the releases, by the backend's name."""
    if backend.name in releases and has_reached(package, releases[backend.name]):
        raise NotNeeded(f"{package} {releases[backend.name]} and later serve this device")
