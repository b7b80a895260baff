"""Tiles of a few fixed sizes, for a device that compiles and keeps a graph for each shape.

Inputs are padded to whole tiles. That wastes arithmetic, but a run over any lengths and batch sizes then
makes at most eight shapes of matmul.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from .._problem import Band

# A square tile takes two shapes of matmul. Dropout, or rows that do not fill the square, make it three.
_SIDES = (128, 512, 1024, 2048)
_FEWER_SIDES = (256, 1024)
# Decoding has too few queries to pad.
_FEWEST_QUERIES = 17
# A slab has sequences enough for so many scores a tile.
_FEWEST_SCORES = 2**20
# What the calls of one tile are taken to cost, in scores: about 35 calls of 40 µs, at 2 TFLOP/s.
_CALLS_AS_SCORES = 2**22


class Square(NamedTuple):
    sequences: int
    heads: int
    queries: int
    keys: int

    def padded(self, batch: int, query_count: int, key_count: int) -> tuple[int, int, int]:
        return _up(batch, self.sequences), _up(query_count, self.queries), _up(key_count, self.keys)

    def key_runs(self, start: int, stop: int) -> list[slice]:
        return [
            slice(first, first + self.keys) for first in range(start - start % self.keys, stop, self.keys)
        ]


def cheapest(q: Tensor, k: Tensor, band: Band, drops: bool, scores: int, must_fit: bool) -> Square | None:
    """`scores` is the most that a tile may hold. With `must_fit`, only one that needs no padding will do."""
    sizes, key_heads = (len(q), q.shape[1], k.shape[1]), k.shape[2]
    if sizes[1] < _FEWEST_QUERIES or not (q.numel() and k.numel()):
        return None
    group, squares = q.shape[2] // key_heads, []
    for side in _FEWER_SIDES if drops or group.bit_count() > 1 else _SIDES:
        if side < group or side * side > scores:
            continue
        # A slab's copies of the queries and keys must fit too.
        most = min(scores // side**2, max(1, scores // (max(sizes[1] * group, sizes[2]) * q.shape[3])))
        heads = max(count for count in range(1, min(most, key_heads) + 1) if key_heads % count == 0)
        sequences = max(1, min(_FEWEST_SCORES, scores) // (key_heads * side**2))
        square = Square(sequences, heads, side >> (group - 1).bit_length(), side)
        if not must_fit or square.padded(*sizes) == sizes:
            squares.append(square)

    def cost(square: Square) -> int:
        batch, query_count, key_count = square.padded(*sizes)
        starts = range(0, query_count, square.queries)
        seen = (band.keys_seen(first, first + square.queries, key_count) for first in starts)
        tiles = sum(len(square.key_runs(start, stop)) for start, stop in seen if start < stop)
        slabs = batch // square.sequences * key_heads // square.heads
        return slabs * tiles * (math.prod(square) * group + _CALLS_AS_SCORES)

    return min(squares, key=cost, default=None)


def _up(count: int, step: int) -> int:
    return -(-count // step) * step
