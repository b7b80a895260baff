"""Pads a call to whole square tiles."""

from __future__ import annotations

import math
from typing import Any

import torch

from .._problem import Band
from .plan import square_for
from .slab import Inputs, accumulation_dtype


def padded(inputs: Inputs) -> Inputs:
    """The added sequences and queries are to be cut off the result. The added keys are hidden."""
    q, k, mask = inputs.q, inputs.k, inputs.mask
    band, sizes = Band(inputs.offset, inputs.left, inputs.right), (len(q), q.shape[1], k.shape[1])
    square = square_for(q, k, band, mask, inputs.dropout_p > 0, accumulation_dtype(q), must_fit=False)
    if square is None or square.padded(*sizes) == sizes:
        return inputs
    batch, queries, keys = square.padded(*sizes)
    if mask is None and band.keys_seen(0, sizes[1], keys)[1] > sizes[2]:
        mask = torch.ones(1, 1, 1, sizes[2], dtype=torch.bool, device=q.device)
    if mask is not None:
        hidden = False if mask.dtype == torch.bool else -math.inf
        mask = _grown(mask, {0: batch if len(mask) > 1 else 1, 3: keys}, hidden)
    slopes = inputs.slopes
    return inputs._replace(
        q=_grown(q, {0: batch, 1: queries}),
        k=_grown(k, {0: batch, 1: keys}),
        v=_grown(inputs.v, {0: batch, 1: keys}),
        mask=mask,
        slopes=slopes if slopes is None or len(slopes) == 1 else _grown(slopes, {0: batch}),
        query_codes=_grown(inputs.query_codes, {0: batch, 1: queries}),
        key_codes=_grown(inputs.key_codes, {1: keys}),
    )


def _grown(tensor: Any, sizes: dict[int, int], value: float = 0) -> Any:
    if tensor is None:
        return None
    # Not `pad`: to reach the batch it needs eight amounts, and MPS warns and slows down above six.
    for dim, size in sizes.items():
        if size > tensor.shape[dim]:
            shape = (*tensor.shape[:dim], size - tensor.shape[dim], *tensor.shape[dim + 1 :])
            tensor = torch.cat((tensor, tensor.new_full(shape, value)), dim)
    return tensor
