"""Data in float64 on its way to a device that cannot hold it. It is rounded once, as it is moved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._messages import warn_once
from ..backends import Backend
from ..patching import Original
from .float64 import NARROW


def when_refused(retry: Callable[..., Any]) -> Original:
    """A wrapper that costs a successful call nothing. `retry` is called in the same way."""

    def move(original: Original, /, *arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        except TypeError as error:
            if "float64" not in str(error):
                raise
        return retry(original, *arguments, **options)

    return move


def narrowed(data: Any, backend: Backend) -> Any:
    if isinstance(data, torch.Tensor) and data.dtype in NARROW:
        warn_once(f"{backend.name} has no float64, so such inputs and buffers reach it as float32.")
        return data.to(NARROW[data.dtype])
    if type(data) in (list, tuple):
        return type(data)(narrowed(item, backend) for item in data)
    if isinstance(data, Mapping):
        return {key: narrowed(value, backend) for key, value in data.items()}
    return data
