"""Runs a model on each packed sample alone, and joins the outputs as if it had run on the packed rows.

Samples of one length share a call. None is padded: convolutions and Fourier transforms would see the padding.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...patching import Original
from .marks import CACHE_NAMES, Packing, caches_of, tokens_of

Arguments = dict[str, Any]
# These describe the whole row, and the model makes its own for a sample.
_REMADE = ("cache_position",)
_SHARED = ("head_mask", "cross_attn_head_mask", "num_items_in_batch")


def refusal(model: Any, cause: str) -> str:
    return (
        f"{type(model).__name__} was given several samples packed into one row, and cannot keep them apart: "
        f"{cause}. Give each sample a row of its own, with a padding collator."
    )


def can_split(arguments: Mapping[str, Any], packing: Packing) -> bool:
    return _first_unsplittable(arguments, packing) is None


def run_apart(
    forward: Original, model: Any, arguments: Arguments, accepts: Set[str], packing: Packing
) -> Any:
    if cause := _why_not(model, arguments, packing):
        raise ValueError(refusal(model, cause))
    tokens = tokens_of(arguments)
    assert tokens is not None
    wants_fields = arguments.get("return_dict")
    wants_fields = getattr(model.config, "return_dict", True) if wants_fields is None else wants_fields
    arguments = {name: value for name, value in arguments.items() if name not in _REMADE}
    arguments |= {
        name: value for name, value in (("use_cache", False), ("return_dict", True)) if name in accepts
    }
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        arguments["attention_mask"] = (
            torch.ones_like(mask) if packing.holes is None else (~packing.holes).to(mask)
        )

    groups = _Groups(packing, tokens.device)
    outputs = []
    for index in groups.indices:
        parts = {
            name: _split(value, index, packing) for name, value in arguments.items() if name not in _SHARED
        }
        outputs.append(forward(**arguments | parts))
    try:
        joined = groups.join("output", outputs)
    except _NotPerToken as error:
        raise ValueError(refusal(model, f"its {error} is not given token by token")) from None
    return joined.to_tuple() if not wants_fields and hasattr(joined, "to_tuple") else joined


def _why_not(model: Any, arguments: Arguments, packing: Packing) -> str | None:
    if caches_of(arguments):
        return "they must run one by one, and cannot share the cache that was passed"
    if arguments.get("labels") is not None:
        return "they must run one by one, and their losses cannot be joined"
    if name := _first_unsplittable(arguments, packing):
        return f"they must run one by one, and {name} cannot be cut into samples"
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    if torch.distributed.get_world_size() == 1:
        return None
    if any(_is_sharded(parameter) for parameter in model.parameters()):
        return "they must run one by one, and every process of a sharded model must make the same calls"
    if model.training and any(map(_checkpoints_reentrantly, model.modules())):
        return "they must run one by one, and several processes then need use_reentrant=False"
    return None


def _is_sharded(parameter: Tensor) -> bool:
    return any(hasattr(parameter, mark) for mark in ("device_mesh", "_fsdp_flattened", "ds_id"))


def _checkpoints_reentrantly(module: Any) -> bool:
    keywords = getattr(getattr(module, "_gradient_checkpointing_func", None), "keywords", None)
    is_on = getattr(module, "gradient_checkpointing", False)
    return is_on and keywords is not None and keywords.get("use_reentrant", True)


def _first_unsplittable(arguments: Mapping[str, Any], packing: Packing) -> str | None:
    for name, value in arguments.items():
        parts = tree_leaves(value) if isinstance(value, dict | list | tuple) else [value]
        tensors = [part for part in parts if isinstance(part, Tensor) and part.ndim]
        if name not in _REMADE + _SHARED and any(_layout(tensor, packing) is None for tensor in tensors):
            return name
    return None


def _layout(tensor: Tensor, packing: Packing) -> str | None:
    (rows, width), shape = packing.shape, tensor.shape
    if len(shape) == 4 and shape[0] in (1, rows) and shape[2:] == (width, width):
        return "mask"
    if shape == (width,) or (shape[1:2] == (width,) and shape[0] in (1, rows)):
        return "tokens"
    if shape[1:] == (rows, width):
        return "axes"  # position ids for time, height and width
    return None


def _split(value: Any, index: Tensor, packing: Packing) -> Any:
    """The part of an argument that belongs to the samples whose tokens are `index` (samples, length)."""
    if isinstance(value, dict):
        return {key: _split(part, index, packing) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_split(part, index, packing) for part in value)
    if not isinstance(value, Tensor) or value.ndim == 0:
        return value
    index = index.to(value.device)
    rows, width = packing.shape
    layout = _layout(value, packing)
    if layout == "axes":
        return value.flatten(1)[:, index]
    if layout == "mask":
        row, column = index[:, :1, None] // width, index % width
        by_token = value.expand(rows, -1, -1, -1).permute(0, 2, 3, 1)
        return by_token[row, column[:, :, None], column[:, None, :]].permute(0, 3, 1, 2)
    return value.expand(rows, width, *value.shape[2:]).flatten(0, 1)[index]


class _NotPerToken(Exception):
    pass


class _Groups:
    """The samples by length, and the way back from their outputs to the packed rows."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self._shape = packing.shape
        firsts = defaultdict(list)
        for first, length in zip(packing.starts(), packing.lengths, strict=True):
            firsts[length].append(first)
        on_host = [
            torch.tensor(group, device="cpu")[:, None] + torch.arange(length, device="cpu")
            for length, group in firsts.items()
        ]
        self.indices = [index.to(device) for index in on_host]
        self._back = torch.cat([index.flatten() for index in on_host]).argsort().to(device)
        self._firsts = [first for group in firsts.values() for first in group]

    def join(self, name: str, parts: list[Any]) -> Any:
        if name in CACHE_NAMES or parts[0] is None:
            return None
        if type(parts[0]) in (list, tuple):
            return type(parts[0])(self.join(name, list(layer)) for layer in zip(*parts, strict=True))
        if isinstance(parts[0], Mapping):
            return type(parts[0])(**{key: self.join(key, [part[key] for part in parts]) for key in parts[0]})
        if not isinstance(parts[0], Tensor):
            raise _NotPerToken(name)
        pairs = list(zip(parts, self.indices, strict=True))
        rows, width = self._shape
        if parts[0].ndim == 0:  # a mean over tokens, such as a router's loss
            return sum(part * (index.numel() / (rows * width)) for part, index in pairs)
        if "pooler" in name:  # as in one pass, a row is pooled from its first token
            chosen = [self._firsts.index(row * width) for row in range(rows)]
            return torch.cat(parts)[chosen]
        if "attentions" in name and all(part.shape[2:] == index.shape[1:] * 2 for part, index in pairs):
            return self._block_diagonal(pairs)
        if all(part.shape[:2] == index.shape for part, index in pairs):
            return self._in_order([part.flatten(0, 1) for part in parts]).unflatten(0, self._shape)
        if all(len(part) == index.numel() for part, index in pairs):
            return self._in_order(parts)
        raise _NotPerToken(name)

    def _in_order(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts).index_select(0, self._back.to(parts[0].device))

    def _block_diagonal(self, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        rows, width = self._shape
        whole = pairs[0][0].new_zeros(rows, pairs[0][0].shape[1], width, width)
        for part, index in pairs:
            for weights, first in zip(part, index[:, 0].tolist(), strict=True):
                span = slice(first % width, first % width + index.shape[1])
                whole[first // width, :, span, span] = weights
        return whole
