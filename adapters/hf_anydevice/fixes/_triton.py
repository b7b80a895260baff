"""Tells whether a package of Triton kernels can run on this device. If it can, our fixes leave it alone."""

from __future__ import annotations

import functools
from importlib.util import find_spec


@functools.cache
def serves(package: str, device_type: str) -> bool:
    from ..backends import probes

    return find_spec(package) is not None and probes.runs_triton(device_type)
