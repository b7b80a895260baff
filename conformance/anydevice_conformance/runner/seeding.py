"""Gives a test the same random numbers in every lane, and each time that it is repeated."""

from __future__ import annotations

import contextlib
import random
import sys
import warnings
import zlib


def shared_generators() -> list[random.Random]:
    """Those that modules keep for themselves, as transformers' tests do. `set_seed` does not reach them."""
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    return [value for names in namespaces for value in list(names.values()) if type(value) is random.Random]


def seed(test_id: str, generators: list[random.Random]) -> None:
    number = zlib.crc32(test_id.encode())
    for generator in generators:  # among them the one behind the functions of `random`
        generator.seed(number)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(number)
    if torch := sys.modules.get("torch"):
        # A device that cannot be seeded is for the tests to report.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(number)
