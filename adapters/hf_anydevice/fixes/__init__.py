"""The adapters: a folder for each library, a file for each concern.

Concerns that reach across libraries, such as attention, remote code and speed, have a folder each.

These modules are loaded before the libraries that they mend, and without torch for `status()`. So they import
none of them at the top: a repair is handed its module, and imports any helper when it is needed.
"""

from __future__ import annotations

import importlib
import pkgutil

from ..patching import Fix

# Packing comes before attention, which describes the masks that packing builds.
_FOLDERS = (
    "torch",
    "accelerate",
    "transformers",
    "packing",
    "attention",
    "remote",
    "speed",
    "quantized",
    "liger",
    "bitsandbytes",
    "peft",
    "trl",
    "sentence_transformers",
    "diffusers",
)


def catalogue() -> list[Fix]:
    """Every fix in a public module of those folders. Helpers are in modules that start with `_`."""
    fixes: list[Fix] = []
    for folder in _FOLDERS:
        package = importlib.import_module(f"{__name__}.{folder}")
        for found in pkgutil.iter_modules(package.__path__):
            if not found.name.startswith("_"):
                module = importlib.import_module(f"{package.__name__}.{found.name}")
                fixes += [value for value in vars(module).values() if isinstance(value, Fix)]
    return fixes
