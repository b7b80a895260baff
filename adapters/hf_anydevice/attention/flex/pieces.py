"""Flex attention in plain operators, a few queries at a time. Tensors are (B, H, L, D), as in torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, inf
from torch.utils.checkpoint import checkpoint

from ..._modes import constant_when_compiled, runs_eagerly
from ...ops.autocast import autocast_is_on
from ...ops.slices import rows_within, slices
from .._tiled.plan import device_tile_bytes
from .rules import Blocks, Rules

# A call whose scores take less than this share of a tile keeps them for the backward pass.
_WORTH_KEEPING = 1 / 16


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each query's log-sum-exp and largest score."""
    _check(query, key, value, block_mask, enable_gqa)
    narrow = _autocast_dtype(query.device)
    dtype = query.dtype if narrow is None or query.dtype == torch.float64 else narrow
    working = torch.promote_types(dtype, torch.float32)
    query, key, value = (part.to(dtype).to(working) for part in (query, key, value))
    query = query * (query.shape[3] ** -0.5 if scale is None else scale)
    rules = Rules(score_mod, None if block_mask is None else block_mask.mask_mod)
    blocks = None if block_mask is None else Blocks.of(block_mask, key.shape[2])
    with nullcontext() if narrow is None else torch.autocast(query.device.type, enabled=False):
        if runs_eagerly() and query.numel() and key.numel():
            out, lse, largest = _in_pieces(query, key, value, rules, blocks)
        else:
            out, lse, largest = _piece(rules, blocks, 0, 0, query, key, value)
    return out.to(dtype), lse, largest


@constant_when_compiled  # under `hf-anydevice run`, the compiler cannot follow these questions
def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if autocast_is_on(device) else None


def _in_pieces(
    query: Tensor, key: Tensor, value: Tensor, rules: Rules, blocks: Blocks | None
) -> tuple[Tensor, ...]:
    length, tile = query.shape[2], device_tile_bytes(query.device) // query.dtype.itemsize
    scores_a_query = query.shape[:2].numel() * key.shape[2]
    run: Callable[..., Any] = _piece
    captured: list[Tensor] = []
    if torch.is_grad_enabled() and length * scores_a_query > tile * _WORTH_KEEPING:
        rules, captured = rules.frozen(query)
        run = functools.partial(checkpoint, _piece, use_reentrant=False, preserve_rng_state=False)
    runs = list(slices(length, rows_within(tile, scores_a_query)))
    every_key = slice(0, key.shape[2])
    seen = [every_key] * len(runs) if blocks is None or len(runs) == 1 else blocks.keys_seen(runs)
    results = []
    for rows, keys in zip(runs, seen, strict=True):
        parts = query[:, :, rows], key[:, :, keys], value[:, :, keys]
        results.append(run(rules, blocks, rows.start, keys.start, *parts, *captured))
    return tuple(torch.cat(parts, 2) for parts in zip(*results, strict=True))


def _piece(
    rules: Rules,
    blocks: Blocks | None,
    first_query: int,
    first_key: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_captured: Tensor,  # a checkpoint raises if one of its arguments was written to before it recomputes
) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, length, _ = query.shape
    key_heads, key_count = key.shape[1:3]
    bounds = (0, batch), (0, heads), (first_query, first_query + length), (first_key, first_key + key_count)
    places = [torch.arange(start, stop, device=query.device) for start, stop in bounds]

    scores = (query.reshape(batch, key_heads, -1, query.shape[3]) @ key.mT).view(batch, heads, length, -1)
    if blocks is None:
        scores = rules.modified(scores, places)
    else:
        visible = blocks.visible(rules.allowed(places), *places[2:])
        if rules.score_mod is not None:  # its derivative may be NaN where a score is hidden
            scores = rules.modified(scores.where(visible, 0), places)
        scores = scores.where(visible, -inf)

    # A query that sees no key gives zeros, and no gradient.
    largest = scores.detach().amax(3, keepdim=True)
    is_blind = largest == -inf
    weights = (scores - largest.masked_fill(is_blind, 0)).exp()
    total = weights.sum(3, keepdim=True).masked_fill(is_blind, 1)
    out = (weights.reshape(batch, key_heads, -1, key_count) @ value).view(batch, heads, length, -1)
    return out / total, (largest + total.log()).squeeze(3), largest.squeeze(3)


def _check(query: Tensor, key: Tensor, value: Tensor, block_mask: Any, enable_gqa: bool) -> None:
    def refuse(cause: str) -> ValueError:
        shapes = f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
        return ValueError(f"flex_attention {cause}. It got {shapes}.")

    if not query.ndim == key.ndim == value.ndim == 4:
        raise refuse("takes tensors of (batch, heads, length, size)")
    if key.shape[:3] != value.shape[:3] or key.shape[3] != query.shape[3]:
        raise refuse("needs a value for each key, and keys of the queries' size")
    if key.shape[0] != 1 and key.shape[0] != query.shape[0]:
        raise refuse("needs one batch of keys, or as many as of queries")
    if query.shape[1] % key.shape[1] if enable_gqa else query.shape[1] != key.shape[1]:
        raise refuse("needs as many heads of keys as of queries, or with enable_gqa=True a divisor of them")
    if not query.dtype == key.dtype == value.dtype:
        raise refuse(f"needs one dtype, and not {query.dtype}, {key.dtype} and {value.dtype}")
    if block_mask is None:
        return
    if block_mask.kv_num_blocks.device != query.device:
        raise refuse(f"has its block_mask on {block_mask.kv_num_blocks.device}, and not on {query.device}")
    if tuple(block_mask.shape[-2:]) != (query.shape[2], key.shape[2]):
        raise refuse(f"has a block_mask that was made for the lengths {tuple(block_mask.shape[-2:])}")
