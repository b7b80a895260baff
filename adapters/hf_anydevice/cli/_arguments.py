"""Checks that several commands share."""

import argparse
import importlib.util
from collections.abc import Callable

from .._messages import UsageError


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.strip().isdecimal() and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return read


def require(*libraries: str) -> None:
    for library in libraries:
        if importlib.util.find_spec(library) is None:
            raise UsageError(f"{library} is not installed. `hf-anydevice doctor` says what to install here.")
