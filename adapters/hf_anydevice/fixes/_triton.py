"""Tells whether a package of Triton kernels can run on this device. If it can, our fixes leave it alone."""

from __future__ import annotations

import functools
import importlib
from importlib.util import find_spec


@functools.cache
def serves(package: str, device_type: str) -> bool:
    if find_spec(package) is None or find_spec("triton") is None:
        return False
    try:
        driver = importlib.import_module("triton.runtime").driver.active
        target = driver.get_current_target().backend
    except Exception:  # each vendor's build fails in its own way where it finds no device
        return False
    return device_type == {"hip": "cuda"}.get(target, target)
