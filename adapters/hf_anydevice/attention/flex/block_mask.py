"""Makes a block mask a few rows at a time. Uncompiled, torch would hold a value for each query and key."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from ...ops.slices import rows_within, slices
from ...patching import Original
from .._tiled.plan import device_tile_bytes

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


def block_mask_in_pieces(
    create: Original,
    mask_mod: Any,
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
    **options: Any,
) -> Any:
    size = options["BLOCK_SIZE"]
    values = device_tile_bytes(named_device(options["device"])) // torch.int64.itemsize
    step = rows_within(values, (batch or 1) * (heads or 1) * keys, size if isinstance(size, int) else size[0])
    if queries <= step or options.get("compute_dq_write_order"):  # that order is one for the whole mask
        return create(mask_mod, batch, heads, queries, keys, **options)

    def rule_from(first: int) -> Any:
        return lambda b, h, q, k: mask_mod(b, h, q + first, k)

    parts = [
        create(rule_from(rows.start), batch, heads, rows.stop - rows.start, keys, **options)
        for rows in slices(queries, step)
    ]
    lists: dict[str, Any] = {name: _joined(parts, name) for name in _LISTS}
    return flex.BlockMask.from_kv_blocks(
        **lists, BLOCK_SIZE=size, mask_mod=mask_mod, seq_lengths=(queries, keys)
    )


def named_device(device: Any) -> torch.device:
    """A tensor tells what the name means, since `hf-anydevice run` may translate it."""
    named = device if device is not None else torch.accelerator.current_accelerator() or "cpu"
    return torch.empty(0, device=named).device


def _joined(parts: list[Any], name: str) -> Tensor | None:
    lists = [getattr(part, name) for part in parts]
    return None if lists[0] is None else torch.cat(lists, 2)
