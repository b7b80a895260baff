"""Runs a call of SDPA for which the program has switched off every kernel that the device has."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._messages import warn_once
from . import reasons

# The switch is the process's. While this is free, it stands as the program left it.
_lock = threading.RLock()


def with_math_kernel(call: Callable[[], Tensor], query: Any) -> Tensor | None:
    """Repeats a call that has failed. Gives None if the math kernel was allowed, and so is not the cause."""
    if not isinstance(query, Tensor) or reasons.get("sdpa-kernel-choice") != query.device.type:
        return None
    switches = torch.backends.cuda
    with _lock:
        if switches.math_sdp_enabled():
            return None
        switches.enable_math_sdp(True)
        try:
            result = call()
        finally:
            switches.enable_math_sdp(False)
    warn_once(
        "this program allows only fused kernels for attention, and the device has none for some of its "
        "calls. Those run unfused."
    )
    return result
