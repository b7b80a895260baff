"""One slab's inputs laid out for batched matmul, and the scores of its tiles.

The query heads that share a key head are folded into the rows, so keys are never repeated: with G of
them, a slab's queries are (N, Lq * G, D), its keys (N, Lk, D) and a tile (N, queries * G, keys).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _dropout
from .._problem import Band
from .plan import Plan, make_plan

_LOG2_E = math.log2(math.e)
# Weights below e to this power are lost beside the row's largest, and as denormals they stall a CPU.
_NEGLIGIBLE_EXPONENT = -60.0
_FEWEST_KEYS_BY_COLUMNS = 1024
# Columns a power of two apart would all fall into the same few sets of the cache.
_CACHE_LINE_FLOATS = 16


class Inputs(NamedTuple):
    """All that both passes read. Only tensors and numbers, so that it can cross a custom operator."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    slopes: Tensor | None
    mask: Tensor | None  # broadcasts to (B, H, Lq, Lk); boolean or additive
    query_codes: Tensor | None
    key_codes: Tensor | None
    offset: int
    left: int
    right: int
    scale: float
    softcap: float
    dropout_p: float


def _folded(part: Tensor) -> Tensor:
    return part.flatten(2, 3).flatten(0, 1)


def divisor(total: Tensor) -> Tensor:
    """Each row's total, or 1 for a row that sees nothing."""
    return total + (total == 0)


def add_product(target: Tensor, left: Tensor, right: Tensor, factor: float = 1.0) -> None:
    if target.is_cpu:
        target.baddbmm_(left, right, alpha=factor)
    else:
        # Not every backend's matmul can write to a strided view.
        target.add_(torch.bmm(left, right), alpha=factor)


def accumulation_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


class Workspace:
    """The plan of one pass, and the buffers that its tiles share."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.dtype = accumulation_dtype(inputs.q)
        self.group = inputs.q.shape[2] // inputs.k.shape[2]
        band = Band(inputs.offset, inputs.left, inputs.right)
        self.plan: Plan = make_plan(inputs.q, inputs.k, band, inputs.mask, inputs.dropout_p > 0, self.dtype)
        self._buffers: dict[str, Tensor] = {}
        self._views: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self._triangles: dict[bool, Tensor] = {}

    def slabs(self) -> Iterator[Slab]:
        return (Slab(self, sequences, heads) for sequences, heads in self.plan.slabs)

    def buffer(self, name: str, shape: tuple[int, ...], most: int = 0) -> Tensor:
        """Scratch memory that lasts until `name` is asked for again. The first request fixes its size."""
        if (name, shape) not in self._views:
            size = math.prod(shape)
            if name not in self._buffers:
                self._buffers[name] = self.inputs.q.new_empty(
                    shape if size >= most else most, dtype=self.dtype
                )
            whole = self._buffers[name]
            self._views[name, shape] = whole if whole.shape == shape else whole.view(-1)[:size].view(shape)
        return self._views[name, shape]

    def tile(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.buffer(name, shape, math.prod(self.plan.limits) * self.group)

    def triangle(self, upper: bool) -> Tensor:
        """(queries * G, queries): minus infinity strictly above, or below, the diagonal."""
        if upper not in self._triangles:
            size = self.plan.limits.queries
            hidden = self.inputs.q.new_full((size, size), -math.inf, dtype=self.dtype)
            hidden = hidden.triu(1) if upper else hidden.tril(-1)
            if self.group > 1:
                hidden = hidden[:, None].expand(-1, self.group, -1).reshape(-1, size)
            self._triangles[upper] = hidden
        return self._triangles[upper]


class Tile(NamedTuple):
    scores: Tensor
    tanh: Tensor | None  # of the scores before the softcap, for its derivative
    underflows: bool  # whether a mask or bias puts scores far below their row's largest


class Slab:
    def __init__(self, workspace: Workspace, sequences: slice, heads: slice) -> None:
        self.workspace = workspace
        self.inputs = inputs = workspace.inputs
        self.group = workspace.group
        self._sequences, self._heads = sequences, heads
        self._shape = (sequences.stop - sequences.start, heads.stop - heads.start)
        self.query_scale = inputs.scale / (inputs.softcap or 1)
        self.q = self.load_times("q", inputs.q, self.query_scale)
        self.k = self.load("k", inputs.k)
        self.v = self.load("v", inputs.v)
        self.sinks = None if inputs.sinks is None else self._broadcast(inputs.sinks.view(1, -1, 1, 1))
        self._slopes = None if inputs.slopes is None else self._broadcast(inputs.slopes[..., None, None])
        self._mask = None if inputs.mask is None else self._broadcast(inputs.mask)
        # A finite shift keeps a hidden row at exp(-inf) = 0, where its own maximum would give NaN. Only a
        # mask can put real scores as low as floats go; without one, leave room to change the base.
        self.lowest_shift = torch.finfo(workspace.dtype).min / (2 if inputs.mask is None else 1)
        self._codes = None if inputs.query_codes is None else self.fold(inputs.query_codes)

    def part(self, tensor: Tensor) -> Tensor:
        """This slab of a (B, L, heads, X) tensor, as a view (sequences, key heads, L, G or 1, X)."""
        grouped = tensor.unflatten(2, (self.inputs.k.shape[2], tensor.shape[2] // self.inputs.k.shape[2]))
        is_whole = len(self.workspace.plan.slabs) == 1
        return (grouped if is_whole else grouped[self._sequences, :, self._heads]).transpose(1, 2)

    def fold(self, tensor: Tensor) -> Tensor:
        """This slab as (N, rows, X), to be read only."""
        return _folded(self.part(tensor))

    def load(self, name: str, tensor: Tensor) -> Tensor:
        """A copy of this slab, (N, rows, X), in the accumulation dtype."""
        return _folded(self._buffer(name, tensor).copy_(self.part(tensor)))

    def load_times(self, name: str, tensor: Tensor, factor: Tensor | float) -> Tensor:
        """`load`, and a multiplication in the same pass where the dtype allows."""
        part, buffer = self.part(tensor), self._buffer(name, tensor)
        factor = self.unfold(factor) if isinstance(factor, Tensor) else factor
        return _folded(
            torch.mul(part if part.dtype == buffer.dtype else buffer.copy_(part), factor, out=buffer)
        )

    def zeros(self, name: str, tensor: Tensor) -> Tensor:
        """(N, rows, X), in which to add up this slab of `tensor`."""
        return _folded(self._buffer(name, tensor).zero_())

    def key_zeros(self, name: str, tensor: Tensor) -> Tensor:
        """`zeros` for a gradient of keys or values, which the CPU adds to faster by columns."""
        if not tensor.is_cpu or tensor.shape[1] < _FEWEST_KEYS_BY_COLUMNS:
            return self.zeros(name, tensor)
        _, length, _, width = tensor.shape
        columns = self.workspace.buffer(name, (len(self.q), width, length + _CACHE_LINE_FLOATS))
        return columns.zero_()[..., :length].mT

    def store(self, tensor: Tensor, folded: Tensor) -> None:
        part = self.part(tensor)
        part.copy_(folded.view(part.shape))

    def _buffer(self, name: str, tensor: Tensor) -> Tensor:
        _, length, heads, width = tensor.shape
        return self.workspace.buffer(name, (*self._shape, length, heads // self.inputs.k.shape[2], width))

    def rows(self, queries: slice) -> slice:
        return slice(queries.start * self.group, queries.stop * self.group)

    def unfold(self, folded: Tensor) -> Tensor:
        """(N, rows, X) as (sequences, key heads, queries, G, X)."""
        return folded.view(*self._shape, folded.shape[1] // self.group, self.group, folded.shape[2])

    def tile(self, q_block: Tensor, k_run: Tensor, queries: slice, keys: slice) -> Tile:
        shape = (q_block.shape[0], q_block.shape[1], k_run.shape[1])
        scores = torch.bmm(q_block, k_run.mT, out=self.workspace.tile("scores", shape))
        tanh = None
        if self.inputs.softcap:
            tanh = scores.tanh_()
            scores = torch.mul(tanh, self.inputs.softcap, out=self.workspace.tile("capped", shape))
        if self._slopes is not None:
            self.unfold(scores).addcmul_(self._slopes, self._distances(queries, keys), value=-1)
        if self._mask is not None:
            self.unfold(scores).add_(self._mask_bias(self._mask, queries, keys))
        on_edge = self._hide_outside_band(scores, queries, keys)
        return Tile(scores, tanh, on_edge or self._slopes is not None or self._mask is not None)

    def weights(self, tile: Tile, shift: Tensor) -> Tensor:
        """exp(scores - shift), in the place of the scores."""
        scores = tile.scores
        if not (tile.underflows and scores.is_cpu):
            return scores.sub_(shift).exp_()
        # The CPU's exp is the faster of the two, but some fifty times slower where it underflows.
        if self._slopes is None and self._mask is None:
            return torch.add(shift * -_LOG2_E, scores, alpha=_LOG2_E, out=scores).exp2_()
        exponents = scores.sub_(shift)
        if self._slopes is not None:
            torch.threshold_(exponents, _NEGLIGIBLE_EXPONENT, -math.inf)
        return exponents.mul_(_LOG2_E).exp2_()

    def kept(self, queries: slice, keys: slice) -> Tensor | None:
        if self._codes is None or self.inputs.key_codes is None:
            return None
        return _dropout.kept(self._codes[:, self.rows(queries)], self.inputs.key_codes[:, keys])

    def _broadcast(self, tensor: Tensor) -> Tensor:
        """This slab of a tensor that broadcasts to (B, H, Lq, Lk), laid out like an unfolded tile."""
        if tensor.shape[0] > 1:
            tensor = tensor[self._sequences]
        if tensor.shape[1] == 1:
            return tensor.unsqueeze(3)
        return tensor.unflatten(1, (-1, self.group))[:, self._heads].transpose(2, 3)

    def _distances(self, queries: slice, keys: slice) -> Tensor:
        dtype, device, first = self.q.dtype, self.q.device, queries.start + self.inputs.offset - keys.start
        places = torch.arange(first, first + queries.stop - queries.start, dtype=dtype, device=device)
        columns = torch.arange(keys.stop - keys.start, dtype=dtype, device=device)
        return (places.view(-1, 1, 1) - columns).abs_()

    def _mask_bias(self, mask: Tensor, queries: slice, keys: slice) -> Tensor:
        if mask.shape[2] > 1:
            mask = mask[:, :, queries]
        if mask.shape[4] > 1:
            mask = mask[..., keys]
        if mask.dtype != torch.bool:
            return mask
        # 1 - 1/x takes 1 to 0 and 0 to minus infinity, faster than `where` and on barer backends.
        return mask.to(self.q.dtype).reciprocal_().neg_().add_(1)

    def _hide_outside_band(self, scores: Tensor, queries: slice, keys: slice) -> bool:
        """Mask the columns that an edge of the band crosses, and say whether there were any."""
        place, count = queries.start + self.inputs.offset, queries.stop - queries.start
        crossed = False
        for reach, upper in ((self.inputs.left, False), (self.inputs.right, True)):
            edge = place + reach if upper else place - reach
            start, stop = max(edge, keys.start), min(edge + count, keys.stop)
            if reach >= 0 and start < stop:
                hidden = self.workspace.triangle(upper)[: scores.shape[1], start - edge : stop - edge]
                scores[:, :, start - keys.start : stop - keys.start].add_(hidden)
                crossed = True
            # A square tile may reach past the edge altogether.
            start, stop = (edge + count, keys.stop) if upper else (keys.start, edge)
            if reach >= 0 and (start := max(start, keys.start)) < (stop := min(stop, keys.stop)):
                scores[:, :, start - keys.start : stop - keys.start].fill_(-math.inf)
                crossed = True
        return crossed
