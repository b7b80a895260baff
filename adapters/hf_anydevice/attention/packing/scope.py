"""Hands what an outer model found out about packing to the models and mask builders that it calls."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from torch import Tensor

from ...patching import Original
from .marks import Packing


class Scope(NamedTuple):
    # The marks have been read. Position ids that a stock model makes on the way in are not the user's.
    is_decided: bool = False
    # Samples that wait for a body, and a list to which each body that takes them adds itself.
    packing: Packing | None = None
    takers: list[Any] | None = None
    # While a plain body runs: each token's span (B, L), and outside compiled graphs their lengths.
    numbers: Tensor | None = None
    lengths: list[int] | None = None


class _Running(threading.local):
    def __init__(self) -> None:
        self.scope = Scope()


running = _Running()
DECIDED = Scope(is_decided=True)


def within(scope: Scope, function: Original, /, *arguments: Any, **options: Any) -> Any:
    outer, running.scope = running.scope, scope
    try:
        return function(*arguments, **options)
    finally:
        running.scope = outer
