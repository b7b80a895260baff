"""FP8 and MXFP4 as packed weights. The arithmetic that expands them is transformers' own."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...patching import Original
from ._packed_weight import Matrix, packed

# Elements expanded at a time, since each takes 12 bytes on the way.
_PIECE = 2**22


def _grid(scales: Tensor) -> torch.Size:
    return scales.shape[-2:] if scales.ndim >= 2 else torch.Size((1, 1))


def is_fp8(values: Tensor, scales: Tensor) -> bool:
    """With a scale for each block of each matrix. Any other layout is left to transformers."""
    is_scaled = values.ndim >= 2 and scales.numel() == (values.shape[:-2] + _grid(scales)).numel()
    sides = zip(values.shape[-2:], _grid(scales), strict=False)
    return "float8" in str(values.dtype) and is_scaled and all(side % blocks == 0 for side, blocks in sides)


def fp8(dequantize: Original, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    # Several devices cannot compute with float8, so it is kept as bytes and looked up.
    table = torch.arange(256, dtype=torch.uint8, device="cpu").view(values.dtype).float().to(values.device)
    codes = values.view(torch.uint8).reshape(-1, *values.shape[-2:])
    scales = (scales.view(torch.uint8) if scales.element_size() == 1 else scales).reshape(-1, *_grid(scales))
    make = functools.partial(_expand_fp8, dequantize, dtype)
    matrices = [Matrix(make, (*pair, table)) for pair in zip(codes, scales, strict=True)]
    return packed(matrices, values.shape, dtype, values.device)


def _expand_fp8(
    dequantize: Original, dtype: torch.dtype, codes: Tensor, scales: Tensor, table: Tensor
) -> Tensor:
    whole = torch.empty_like(codes, dtype=dtype)
    by_row = scales.unsqueeze(1).expand(-1, len(codes) // len(scales), -1).flatten(0, 1)
    rows = max(1, _PIECE // codes.shape[1])
    for piece, its_codes, its_scales in zip(
        *(one.split(rows) for one in (whole, codes, by_row)), strict=True
    ):
        values = table.index_select(0, its_codes.flatten().int()).view_as(its_codes)
        piece.copy_(dequantize(values, its_scales, output_dtype=dtype))
    return whole


def mxfp4(dequantize: Original, blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    experts, outputs, groups, pairs = blocks.shape
    make = functools.partial(dequantize, dtype=dtype)
    matrices = [Matrix(make, pair) for pair in zip(blocks.split(1), scales.split(1), strict=True)]
    return packed(matrices, (experts, groups * pairs * 2, outputs), dtype, blocks.device)
