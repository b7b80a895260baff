"""The fixes: a folder for each library that they patch, and a file for each concern.

These modules are loaded before the libraries that they mend, and without torch for `status()`. So they import
none of them at the top: a repair is handed its module, and imports any helper when it is needed.
"""

from __future__ import annotations

import importlib
import pkgutil

from .._libraries import MENDED
from ..patching import Fix


def catalogue() -> list[Fix]:
    """Every fix in a public module of those folders. Helpers are in modules that start with `_`."""
    fixes: list[Fix] = []
    for library in MENDED:
        package = importlib.import_module(f"{__name__}.{library}")
        for found in pkgutil.iter_modules(package.__path__):
            if not found.name.startswith("_"):
                module = importlib.import_module(f"{package.__name__}.{found.name}")
                fixes += [value for value in vars(module).values() if isinstance(value, Fix)]
    return fixes
