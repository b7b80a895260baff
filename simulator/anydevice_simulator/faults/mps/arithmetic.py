"""Operators that work element by element."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from ..catalogue import fault
from ..effects import from_start


@fault("187117 191929 193057 187229", "add sub mul div", torch="<2.14")
def cpu_scalar_offset(call: Call) -> None:
    """An operand without dimensions that is on the CPU is read from the start of its storage."""
    for name in ("self", "other"):
        operand = call.given[name]
        # torch converts a float64 scalar first, and reads it rightly for that.
        if isinstance(operand, Tensor) and operand.is_cpu and not operand.dim() and not _is_wide(operand):
            call.change(**{name: from_start(operand)})


def _is_wide(scalar: Tensor) -> bool:
    return scalar.dtype in (torch.float64, torch.complex128)
