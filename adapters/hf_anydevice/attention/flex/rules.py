"""What a call of flex attention says about its scores: the caller's two functions, and the mask's blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_Rule = Callable[..., Tensor]


class Rules(NamedTuple):
    """Each is written for one score. `places` are the numbers of the batches, heads, queries and keys."""

    score_mod: _Rule | None
    mask_mod: _Rule | None

    def modified(self, scores: Tensor, places: Sequence[Tensor]) -> Tensor:
        if self.score_mod is None:
            return scores
        return _for_each(self.score_mod, places, scores).to(scores.dtype)

    def allowed(self, places: Sequence[Tensor]) -> Tensor:
        assert self.mask_mod is not None
        return _for_each(self.mask_mod, places)

    def frozen(self, like: Tensor) -> tuple[Rules, list[Tensor]]:
        """Rules for the backward pass, and the tensors that they read.

        By then a closure's variables may name other tensors, so each function is recorded as it is now.
        """
        places = [torch.zeros((), dtype=torch.int64, device=like.device) for _ in range(4)]
        graphs = [
            None if rule is None else _recorded(rule, *leading, *places)
            for rule, leading in zip(self, ([like.new_zeros(())], []), strict=True)
        ]
        captured = [
            getattr(graph, node.target)
            for graph in graphs
            if graph is not None
            for node in graph.graph.nodes
            if node.op == "get_attr"
        ]
        return Rules(*graphs), captured


def _for_each(rule: _Rule, places: Sequence[Tensor], *scores: Tensor) -> Tensor:
    for axis in (3, 2, 1, 0):
        mapped = [0 if other == axis else None for other in range(4)]
        rule = torch.vmap(rule, in_dims=(*[0] * len(scores), *mapped))
    return _indexing_by_tensors(rule, *scores, *places)


class _IndexingByTensors(TorchFunctionMode):
    """Otherwise `table[q]` would read q as a number. torch's mode for this has no backward under `vmap`."""

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is Tensor.__getitem__:
            table, index = arguments
            parts = index if isinstance(index, tuple) else (index,)
            if all(isinstance(part, Tensor) or type(part) is int for part in parts):
                numbers = [
                    torch.full((), part, device=table.device) if type(part) is int else part for part in parts
                ]
                return torch.ops.aten.index(table, numbers)
        return function(*arguments, **options or {})


def _indexing_by_tensors(rule: _Rule, *arguments: Tensor) -> Tensor:
    with _IndexingByTensors():
        return rule(*arguments)


def _recorded(rule: _Rule, *samples: Tensor) -> Any:
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch.no_grad():
        return make_fx(lambda *arguments: _indexing_by_tensors(rule, *arguments))(*samples)


class Blocks(NamedTuple):
    """A block that is `whole` is seen, and in one that is `partial` the mask's function decides."""

    partial: Tensor  # (B or 1, H or 1, blocks of queries, blocks of keys)
    whole: Tensor
    rows: int
    columns: int

    @staticmethod
    def of(mask: Any, key_count: int) -> Blocks:
        rows, columns = mask.BLOCK_SIZE
        width = -(-key_count // columns)
        partial = _listed(mask.kv_num_blocks, mask.kv_indices, width)
        if mask.full_kv_num_blocks is None:
            return Blocks(partial, torch.zeros_like(partial), rows, columns)
        return Blocks(partial, _listed(mask.full_kv_num_blocks, mask.full_kv_indices, width), rows, columns)

    def visible(self, allowed: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        partial, whole = (
            blocks.index_select(2, queries // self.rows).index_select(3, keys // self.columns)
            for blocks in (self.partial, self.whole)
        )
        return whole | (partial & allowed)

    def keys_seen(self, runs: Sequence[slice]) -> list[slice]:
        """For each run of queries, the keys outside which it sees nothing. Waits for the device once."""
        used = (self.partial | self.whole).flatten(0, 1).any(0).cpu()
        spans = []
        for run in runs:
            listed = used[run.start // self.rows : (run.stop - 1) // self.rows + 1].any(0).nonzero()
            first, last = (int(listed[0]), int(listed[-1])) if len(listed) else (0, 0)
            spans.append(slice(first * self.columns, (last + 1) * self.columns))
        return spans


def _listed(counts: Tensor, indices: Tensor, width: int) -> Tensor:
    """Each row of a `BlockMask` lists its blocks first, and `counts` says how many they are."""
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    columns = indices.long().where(is_listed, width).clamp(max=width)
    marks = indices.new_zeros(*indices.shape[:-1], width + 1).scatter(-1, columns, 1)
    return marks[(None,) * (4 - marks.ndim)][..., :width].bool()
