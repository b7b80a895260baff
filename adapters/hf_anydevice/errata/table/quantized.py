"""bitsandbytes' 4-bit products. They are guarded once that library is imported."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..probing import agrees
from ..row import Erratum, Known, Mend, When
from ._common import always, numbers

_BITSANDBYTES = "https://github.com/bitsandbytes-foundation/bitsandbytes"
_SHAPE, _BLOCK = [256, 512], 64
_operators = torch.ops.bitsandbytes


def _expanded_first(
    _: Any,
    inputs: Tensor,
    codes: Tensor,
    shape: Sequence[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    *nested: Any,
) -> Tensor:
    if nested and nested[0] is not None:  # the scales are quantized in their turn, in blocks of 256
        scale_codes, table, offset = nested
        scales = _operators.dequantize_blockwise(scale_codes, scales, table, 256, torch.float32) + offset
    return functional.linear(
        inputs, _operators.dequantize_4bit(codes, scales, block, kind, shape, inputs.dtype), bias
    )


def _row_by_table(
    _: Any, inputs: Tensor, codes: Tensor, shape: Sequence[int], scales: Tensor, table: Tensor, block: int
) -> Tensor:
    """This operator is not told the format, only the sixteen values that a code stands for."""
    packed = codes.flatten().view(torch.uint8)
    values = table[torch.stack([packed >> 4, packed & 15], 1).int()].view(-1, block)
    return functional.linear(inputs, values.mul_(scales[:, None]).view(*shape).to(inputs.dtype))


def _weight(device: torch.device) -> tuple[Tensor, Tensor]:
    """Any bytes are valid codes, and quantizing would take much longer than the probe."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (_SHAPE[0] * _SHAPE[1] // 2, 1), generator=generator, dtype=torch.uint8)
    return codes.to(device), numbers(device, 2 * len(codes) // _BLOCK).abs()


def _probe_product(device: torch.device) -> bool:
    codes, scales = _weight(device)
    call = numbers(device, 8, _SHAPE[1], dtype=torch.bfloat16), codes, _SHAPE, scales, _BLOCK, "nf4"
    return agrees(_operators.gemm_4bit(*call), _expanded_first(None, *call))


def _probe_row(device: torch.device) -> bool:
    from bitsandbytes.functional import get_4bit_type

    codes, scales = _weight(device)
    inputs, table = numbers(device, 1, _SHAPE[1], dtype=torch.bfloat16), get_4bit_type("nf4", device=device)
    call = inputs, codes, _SHAPE, scales, table, _BLOCK
    return agrees(_operators.gemv_4bit(*call), _row_by_table(None, *call))


ERRATA = [
    Erratum(
        "fused-4bit-product",
        "rocm",
        f"{_BITSANDBYTES}/issues/2087",
        fault="bitsandbytes' fused 4-bit product is wrong in its binary for ROCm 6.4.",
        remedy="The weight is expanded first.",
        known=Known(system=">=6.4,<6.5", chips=("gfx1100",)),
        mends=[Mend("bitsandbytes::gemm_4bit", always, _expanded_first)],
        probe=_probe_product,
        when=When.FIRST_TRIGGER,
    ),
    Erratum(
        "single-row-4bit-product",
        "rocm",
        f"{_BITSANDBYTES}/issues/1887",
        fault="Before bitsandbytes 0.50, half of its 4-bit product for one row is wrong on Instinct cards.",
        remedy="The weight is expanded first.",
        known=Known(chips=("gfx9",)),
        mends=[Mend("bitsandbytes::gemv_4bit", always, _row_by_table)],
        probe=_probe_row,
        when=When.FIRST_TRIGGER,
    ),
]
