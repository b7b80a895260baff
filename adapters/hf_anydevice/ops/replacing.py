"""Replaces some of torch's functions within a `with` block, on this thread only."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch.overrides import TorchFunctionMode


class Replacing(TorchFunctionMode):
    """Each replacement is given torch's own function, and then the call's arguments."""

    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if replacement := self._replacements.get(func):
            return replacement(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})
