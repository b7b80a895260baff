"""bitsandbytes' portable kernels count on `torch.compile`, both for speed and to need no temporaries."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend, probes
from ...patching import Original

# Elements at a time: a multiple of every block size.
PIECE = 2**21
# Uncompiled, expanding a weight holds its index twice and its value twice.
_TEMPORARY_BYTES_A_WEIGHT = 20
_SHARE_OF_MEMORY = 0.1


def plain_unless_compilable(backend: Backend) -> Original:
    def call(original: Original, first: Tensor, *arguments: Any, **options: Any) -> Any:
        is_hopeless = _is_ours(first, backend) and not probes.compiles(first.device)
        return (inspect.unwrap(original) if is_hopeless else original)(first, *arguments, **options)

    return call


def expanding_in_pieces(backend: Backend) -> Original:
    whole_or_plain = plain_unless_compilable(backend)

    def expand(
        original: Original,
        packed: Tensor,
        scales: Tensor,
        code: Tensor,
        block: int,
        shape: Sequence[int],
        dtype: torch.dtype,
    ) -> Tensor:
        size = math.prod(shape)
        if size <= PIECE or not _is_ours(packed, backend) or _fits_whole(size, packed.device, backend):
            return whole_or_plain(original, packed, scales, code, block, shape, dtype)
        whole = packed.new_empty(size, dtype=dtype)
        pieces = zip(whole.split(PIECE), packed.split(PIECE // 2), scales.split(PIECE // block), strict=False)
        for piece, its_bytes, its_scales in pieces:
            piece.copy_(whole_or_plain(original, its_bytes, its_scales, code, block, piece.shape, dtype))
        return whole.view(-1, *shape[1:])

    return expand


def _is_ours(tensor: Tensor, backend: Backend) -> bool:
    return backend.owns(tensor.device) and not torch.compiler.is_compiling()


def _fits_whole(size: int, device: torch.device, backend: Backend) -> bool:
    """Even a compiler that works gives up after eight shapes, and then runs the plain function unasked."""
    room = (backend.total_memory(device) or 0) * _SHARE_OF_MEMORY
    return probes.compiles(device) and size * _TEMPORARY_BYTES_A_WEIGHT <= room
