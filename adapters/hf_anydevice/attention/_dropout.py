"""Dropout that any tile can recompute from a few random numbers a row and a column.

Each query and each key draws a vector of random bytes from the device's generator. Their dot product
modulo 256 is uniform, and independent between any few entries of the score matrix. So the backward
pass needs no generator state, no integer operator and no word with the host. Bytes are exact in tf32
and bfloat16 too, and their sums in float32, so every matmul gives the same bits.
"""

from __future__ import annotations

import torch
from torch import Tensor

_BYTES = 16
_LEVELS = 256


def draw_codes(q: Tensor, key_count: int, dropout_p: float) -> tuple[Tensor, Tensor]:
    """Codes for the queries (B, Lq, H, bytes + 1) and for the keys (bytes, Lk)."""
    uniform = torch.rand(*q.shape[:3], _BYTES + 1, dtype=torch.float32, device=q.device)
    fractions = (uniform[..., :-1] * _LEVELS).floor() / _LEVELS
    # A dithered threshold makes the rate dropout_p itself, not the nearest multiple of 1/256.
    thresholds = dropout_p - uniform[..., -1:] / _LEVELS
    key_codes = (torch.rand(_BYTES, key_count, dtype=torch.float32, device=q.device) * _LEVELS).floor()
    return torch.cat((fractions, thresholds), -1), key_codes


def kept(query_codes: Tensor, key_codes: Tensor) -> Tensor:
    """1.0 where a weight stays and 0.0 where it is dropped."""
    uniform = (query_codes[..., :-1] @ key_codes).frac()
    # Not in place, which torchvulkan gets wrong.
    return (uniform >= query_codes[..., -1:]).to(uniform.dtype)


def gain(dropout_p: float) -> float:
    """What the weights that stay are multiplied by."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
