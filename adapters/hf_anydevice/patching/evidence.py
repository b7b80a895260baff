"""Retiring a fix on what is known of a release.

A name that upstream's code lacks is no evidence, since it may have moved. So a fix retires by one of these
or by a probe of behaviour, and otherwise stays on.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from .fix import NotNeeded

if TYPE_CHECKING:
    from packaging.version import Version

    from ..backends import Backend


def is_older(package: str, release: str) -> bool:
    """A development build counts as the release that it leads to."""
    return _installed(package).release < _parse(release).release


def absent_before(package: str, release: str) -> None:
    """The code that has the gap came with this release."""
    if is_older(package, release):
        raise NotNeeded(f"{package} has no such code before {release}")


def mended_in(package: str, release: str) -> None:
    """This release holds the mend. A development build that leads to it may not."""
    if _installed(package) >= _parse(release):
        raise NotNeeded(f"mended in {package} {release}")


def mended_for(backend: Backend, package: str, **releases: str) -> None:
    """Upstream adds devices to its lists one by one: these are the releases, by the backend's name."""
    if backend.name in releases and _installed(package) >= _parse(releases[backend.name]):
        raise NotNeeded(f"{package} {releases[backend.name]} and later serve this device")


def _installed(package: str) -> Version:
    return _parse(str(sys.modules[package].__version__))


def _parse(version: str) -> Version:
    from packaging.version import Version

    return Version(version)
