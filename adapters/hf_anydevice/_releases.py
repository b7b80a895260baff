"""Which release of a library is installed, and which releases the project is tested with."""

from __future__ import annotations

import functools
import importlib.metadata
import sys

from packaging.version import Version

# The oldest and the newest, by major and minor number.
UNDER_TEST = {
    "torch": ((2, 4), (2, 16)),
    "transformers": ((4, 46), (5, 27)),
    "accelerate": ((1, 0), (1, 16)),
}


def installed(package: str) -> Version:
    """Asks the installer about a package that is not imported yet, or has not yet set `__version__`."""
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    return _parsed(str(version)) if version else _recorded(package)


def is_older(package: str, release: str) -> bool:
    """A development build counts as the release that it leads to."""
    return installed(package) < _parsed(f"{release}.dev0")


def has_reached(package: str, release: str) -> bool:
    """Whether a change made for this release is surely there. A development build may still lack it."""
    return installed(package) >= _parsed(release)


@functools.cache
def untested() -> dict[str, str]:
    """The version of each installed library that is older or newer than those under test."""
    found = {}
    for package, (oldest, newest) in UNDER_TEST.items():
        try:
            version = _recorded(package)
        except importlib.metadata.PackageNotFoundError:
            continue
        if not oldest <= version.release[:2] <= newest:
            found[package] = str(version)
    return found


_parsed = functools.cache(Version)


@functools.cache
def _recorded(package: str) -> Version:
    return Version(importlib.metadata.version(package))
