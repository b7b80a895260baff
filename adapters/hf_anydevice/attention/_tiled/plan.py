"""How the score matrix is cut into tiles.

A *slab* is some key heads of some sequences, worked on together. Within it a *block* is a run of
queries, and a *tile* is a block against a run of keys. Sizes depend only on shapes, the dtype and the
device's total memory, never on what is free, so a run repeats exactly.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import backends
from .._problem import Band
from .squares import Square, cheapest

# A CPU wants the two tiles of the backward pass to stay in a core's cache.
_CPU_TILE_BYTES = 2**20
_CPU_SLAB_BYTES = 2**25
_CPU_ROWS = 256
_CPU_NARROWEST_BAND_ROWS = 64
# A device wants few calls, so its tiles are as large as its memory comfortably allows.
_SMALLEST_TILE_BYTES = 2**18
_LARGEST_TILE_BYTES = 2**27
_TILES_IN_MEMORY = 64
_MEMORY_IF_UNKNOWN = 2**32
_DEVICE_ROWS = 256
_KEY_ALIGNMENT = 16


class Limits(NamedTuple):
    heads: int  # key heads in a slab, counted over its sequences
    queries: int
    keys: int


class Block(NamedTuple):
    queries: slice
    key_runs: list[slice]


class Plan(NamedTuple):
    limits: Limits
    slabs: list[tuple[slice, slice]]  # sequences, key heads
    blocks: list[Block]  # without those that see no key


def make_plan(q: Tensor, k: Tensor, band: Band, mask: Tensor | None, drops: bool, dtype: torch.dtype) -> Plan:
    batch, query_count = q.shape[:2]
    key_count, key_heads = k.shape[1:3]
    if square := square_for(q, k, band, mask, drops, dtype, must_fit=True):
        limits = Limits(square.sequences * square.heads, square.queries, square.keys)
    else:
        limits = choose_limits(q, k, band, dtype) if q.numel() and k.numel() else Limits(key_heads, 1, 1)
    query_runs = _runs(0, query_count, limits.queries)
    blocks = []
    for queries, unmasked in zip(query_runs, _unmasked_keys(mask, query_runs, key_count), strict=True):
        start, stop = band.keys_seen(queries.start, queries.stop, key_count)
        start, stop = max(start, unmasked[0]), min(stop, unmasked[1])
        if start < stop:
            key_runs = square.key_runs(start, stop) if square else _even_runs(start, stop, limits.keys)
            blocks.append(Block(queries, key_runs))
    sequence_runs = _runs(0, batch, max(1, limits.heads // key_heads))
    head_runs = _runs(0, key_heads, limits.heads)
    slabs = [(sequences, heads) for sequences in sequence_runs for heads in head_runs]
    return Plan(limits, slabs, blocks)


def square_for(
    q: Tensor, k: Tensor, band: Band, mask: Tensor | None, drops: bool, dtype: torch.dtype, must_fit: bool
) -> Square | None:
    """Not under a mask with a row for each query, which is too large to pad."""
    backend = backends.for_device(q.device)
    if backend is None or not backend.compiles_each_shape:
        return None
    if mask is not None and mask.shape[2:] != (1, k.shape[1]):
        return None
    return cheapest(q, k, band, drops, device_tile_bytes(q.device) // dtype.itemsize, must_fit)


def choose_limits(q: Tensor, k: Tensor, band: Band, dtype: torch.dtype) -> Limits:
    batch, query_count, heads, head_dim = q.shape
    key_count, key_heads = k.shape[1:3]
    group = heads // key_heads
    banded = band.left >= 0 or band.right >= 0
    width = min(key_count, band.left + band.right + 1) if min(band.left, band.right) >= 0 else key_count

    # A block computes as many hidden scores a row as it has queries, so a narrow band wants short blocks.
    if q.is_cpu:
        scores, slab_size = _CPU_TILE_BYTES // dtype.itemsize, _CPU_SLAB_BYTES // dtype.itemsize
        queries = _CPU_ROWS // group
        if banded:
            queries = min(queries, max(_CPU_NARROWEST_BAND_ROWS, width // 16))
    else:
        scores = device_tile_bytes(q.device) // dtype.itemsize
        slab_size = scores
        queries = max(scores // (batch * heads * width), min(_DEVICE_ROWS, math.isqrt(scores) // group))
        if banded:
            queries = min(queries, max(_DEVICE_ROWS, width // 4))
    queries = query_count if queries >= query_count else _power_of_two_within(queries)

    keys = max(1, min(key_count, width + queries - 1, scores // (queries * group)))
    heads_by_tile = scores // (queries * group * keys)
    heads_by_copies = slab_size // (max(query_count * group, key_count) * head_dim)
    slab_heads = _power_of_two_within(min(heads_by_tile, heads_by_copies))
    return Limits(min(slab_heads, batch * key_heads), queries, keys)


@functools.cache
def total_memory(device: torch.device) -> int:
    backend = backends.for_device(device)
    return (None if backend is None else backend.total_memory(device)) or _MEMORY_IF_UNKNOWN


def device_tile_bytes(device: torch.device) -> int:
    return min(max(total_memory(device) // _TILES_IN_MEMORY, _SMALLEST_TILE_BYTES), _LARGEST_TILE_BYTES)


def _unmasked_keys(mask: Tensor | None, query_runs: list[slice], key_count: int) -> list[tuple[int, int]]:
    """The start and stop of the keys that a dense mask leaves each block. Waits for the device once."""
    if mask is None or mask.dtype != torch.bool or 1 in mask.shape[2:] or len(query_runs) == 1:
        return [(0, key_count)] * len(query_runs)
    seen = torch.stack([mask[:, :, queries].any(2).flatten(0, 1).any(0) for queries in query_runs]).cpu()
    columns = (row.nonzero() for row in seen)
    return [(int(keys[0]), int(keys[-1]) + 1) if len(keys) else (0, 0) for keys in columns]


def _power_of_two_within(limit: int) -> int:
    return 1 << (max(1, limit).bit_length() - 1)


def _runs(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def _even_runs(start: int, stop: int, limit: int) -> list[slice]:
    """The fewest runs within the limit, of about one size: a sliver costs as many calls as a full tile."""
    size = math.ceil((stop - start) / math.ceil((stop - start) / limit))
    return _runs(start, stop, min(limit, math.ceil(size / _KEY_ALIGNMENT) * _KEY_ALIGNMENT))
