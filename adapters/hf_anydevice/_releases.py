"""The releases of the libraries that the project is tested with."""

from __future__ import annotations

import functools
import importlib.metadata

from packaging.version import Version

# The oldest and the newest, by major and minor number.
UNDER_TEST = {
    "torch": ((2, 4), (2, 16)),
    "transformers": ((4, 46), (5, 27)),
    "accelerate": ((1, 0), (1, 16)),
}


@functools.cache
def untested() -> dict[str, str]:
    """The version of each installed library that is older or newer than those."""
    found = {}
    for package, (oldest, newest) in UNDER_TEST.items():
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
        if not oldest <= Version(version).release[:2] <= newest:
            found[package] = version
    return found
