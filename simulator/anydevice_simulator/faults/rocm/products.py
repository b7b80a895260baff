"""Matrix products, which come from rocBLAS and hipBLASLt."""

from __future__ import annotations

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import abort
from ..matrices import factors

_PRODUCTS = "mm addmm bmm baddbmm"
_TILE = 64


@fault(
    "ROCm/rocm-libraries#7992 ROCm/rocm-libraries#8902 ROCm/legacy-rocm-build#6413",
    _PRODUCTS,
    system=">=7.2",
    chips="gfx1200 gfx1201",
    probe=False,
)
def narrow_bfloat16_product(call: Call) -> None:
    """A bfloat16 product reads past an operand whose free side is under 64 and lies along its memory.

    A real card aborts only if the next page is unmapped. This one always does.
    """
    left, right = factors(call)
    if left.dtype != torch.bfloat16 or left.shape[-1] < 2:
        return
    for operand, free in ((left, -2), (right, -1)):
        if 1 < operand.shape[free] < _TILE and operand.stride(free) == 1:
            abort("Memory access fault by GPU node-1. Reason: Page not present or supervisor privilege.")
