"""Rotary position embedding, as flash_attn applies it."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import DENSE, PACKED, check_device, check_tensor, read_integers, read_lengths


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`flash_attn.layers.rotary`'s function, for x (B, L, H, D), or (T, H, D) with `cu_seqlens`."""
    check_tensor("x", x, DENSE if cu_seqlens is None else PACKED)
    lengths = (
        [x.shape[1]] * len(x) if cu_seqlens is None else read_lengths("cu_seqlens", cu_seqlens, len(x), x)
    )
    counts = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    if isinstance(seqlen_offsets, Tensor):
        seqlen_offsets = read_integers("seqlen_offsets", seqlen_offsets, ("batch",), x)
    shifts = (seqlen_offsets - counts.cumsum(0) + counts).repeat_interleave(counts)
    positions = torch.arange(len(shifts), device="cpu") + shifts
    check_tables(cos, sin, x, int(positions.max()) + 1 if len(positions) else 0)
    turned = rotate(x.flatten(0, -3)[None], cos, sin, positions[None], interleaved).view(x.shape)
    return x.copy_(turned) if inplace else turned


def check_tables(cos: Tensor, sin: Tensor, q: Tensor, positions_needed: int) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table, ("positions", "rotary_dim / 2"))
        check_device(name, table, q)
    if sin.shape != cos.shape:
        raise ValueError(f"rotary_sin has shape {tuple(sin.shape)}, but rotary_cos has {tuple(cos.shape)}")
    if 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(f"rotary_cos turns {2 * cos.shape[1]} dimensions, but a head has {q.shape[-1]}")
    if len(cos) < positions_needed:
        raise ValueError(f"rotary_cos has {len(cos)} positions, but {positions_needed} are needed")


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x (B, L, H, D) turned to `positions` (B, L or 1). Dimensions beyond the tables' stay as they are."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    positions, pairs = positions.to(x.device), cos.shape[1]
    cos, sin = (table[positions].unsqueeze(2).to(dtype) for table in (cos, sin))
    pair_shape, pair_dim = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].to(dtype).unflatten(-1, pair_shape).unbind(pair_dim)
    turned = torch.stack((first * cos - second * sin, first * sin + second * cos), pair_dim)
    return torch.cat((turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]), -1)
