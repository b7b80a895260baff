"""bitsandbytes' portable kernels count on `torch.compile`, both for speed and to need no temporaries."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...patching import Original

# Elements at a time: a multiple of every block size.
PIECE = 2**21


def compiled_form(function: object) -> Original | None:
    """Of a function that tries it first, and goes back to the plain form on any error."""
    held = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    return next((value for value in held if hasattr(value, "_torchdynamo_orig_callable")), None)


def trying_once(compiled: Any, backend: Backend) -> Callable[..., Any]:
    plain = compiled.__wrapped__
    in_pieces = _IN_PIECES.get(plain.__name__, lambda plain, *arguments: plain(*arguments))
    compiles = True

    def call(original: Original, *arguments: Any, **options: Any) -> Any:
        nonlocal compiles
        if options or not backend.owns(arguments[0].device):
            return original(*arguments, **options)
        if compiles:
            try:
                return compiled(*arguments)
            except Exception as error:
                compiles = backend.is_out_of_memory(error)
        return in_pieces(plain, *arguments)

    return call


def _dequantize_4bit(
    plain: Original,
    packed: Tensor,
    scales: Tensor,
    code: Tensor,
    block: int,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    if (size := math.prod(shape)) <= PIECE:
        return plain(packed, scales, code, block, shape, dtype)
    whole = packed.new_empty(size, dtype=dtype)
    pieces = zip(whole.split(PIECE), packed.split(PIECE // 2), scales.split(PIECE // block), strict=False)
    for piece, its_bytes, its_scales in pieces:
        piece.copy_(plain(its_bytes, its_scales, code, block, piece.shape, dtype))
    return whole.view(-1, *shape[1:])


_IN_PIECES: dict[str, Callable[..., Any]] = {"_dequantize_4bit_compute": _dequantize_4bit}
