"""The option `faults`: the wrong numbers and aborts that people have reported from real kernels.

Each fault is one function in `mps/` or `rocm/`, written from its public report. It is given every call of its
operators, and leaves alone those that do not meet its trigger.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from ..settings import Settings
from . import kernels
from .catalogue import Fault, choose

__all__ = ["Fault", "choose", "install"]


def install(chosen: Sequence[Fault], settings: Settings) -> None:
    """Lay the faults over the kernels that the profile has registered."""
    by_operator = collections.defaultdict(list)
    for fault in chosen:
        for name in fault.operators:
            by_operator[name].append(fault.act)
    for name, acts in by_operator.items():
        kernels.lay_over(name, acts, settings)
