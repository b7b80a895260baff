"""Cheap ways to tell whether an installed library still has a gap, and who is calling."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any


def mentions(function: Any, word: str) -> bool:
    """Whether the function's own code has this word in a name or a short constant.

    Upstream serves a device by naming it (`"mlu"`, `torch.mlu`, `is_torch_mlu_available`), so this shows
    whether a closed list has it, without running anything. Sentences and docstrings do not count.
    """
    function = getattr(function, "fget", None) or getattr(function, "func", function)
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])", re.IGNORECASE)
    return any(pattern.search(text) for text in _words(inspect.unwrap(function).__code__))


def is_older(package: str, release: str) -> bool:
    """For gaps that cannot be probed. A development build counts as the release that it leads to."""
    from packaging.version import Version

    return Version(sys.modules[package].__version__).release < Version(release).release


def calling_frame(*skipped: str) -> FrameType:
    """The nearest caller outside this package and outside the modules whose names start with `skipped`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("hf_anydevice.", *skipped)):
        frame = frame.f_back
    return frame


def _words(constant: object) -> Iterator[str]:
    if isinstance(constant, CodeType):
        yield from constant.co_names
        yield from _words(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for item in constant:
            yield from _words(item)
    elif isinstance(constant, str) and " " not in constant:
        yield constant
