"""Matrix products, which come from rocBLAS and hipBLASLt."""

from __future__ import annotations

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import PAGE_FAULT, abort, scramble
from ..matrices import factors, products

_PRODUCTS = "mm addmm bmm baddbmm"
_TILE = 64
_ROWS_IN_A_GRID = {torch.float32: 2**19, torch.float64: 2**21}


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
            abort(PAGE_FAULT)


@fault(
    "ROCm/legacy-rocm-build#6595 ROCm/legacy-rocm-build#6116 ROCm/rocm-libraries#8645",
    _PRODUCTS,
    system=">=7.1,<7.3",
    chips="gfx1201",
)
def rows_past_grid_unwritten(call: Call) -> None:
    """A product writes only its first 2^19 rows in float32, and its first 2^21 in float64."""
    left, _ = factors(call)
    if left.shape[-2] > (rows := _ROWS_IN_A_GRID.get(left.dtype, left.shape[-2])):
        scramble(call.result[..., rows:, :])


@fault("ROCm/pytorch#3283 ROCm/TheRock#5284", "_grouped_mm", chips="", probe=False)
def grouped_product_has_no_kernel(call: Call) -> None:
    """`_grouped_mm` with weights of three dimensions ends the process, as on Windows."""
    if call.mat2.dim() == 3:
        abort("Windows fatal exception: access violation")


@fault("ROCm/rocm-libraries#11530", "mm", chips="", probe=False)
def float32_product_of_256(call: Call) -> None:
    """A float32 product with all sides 256 gives garbage. It was seen in rocBLAS, and never through torch."""
    if products(call) == [(256, 256, 256)] and call.self.dtype == torch.float32:
        scramble(call.result)
