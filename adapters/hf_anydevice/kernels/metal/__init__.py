"""The kernels for an Apple GPU. Each variant is compiled at its first use, by `torch.mps.compile_shader`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..encoding import Encoding, Parts
from ._plan import FLOATS, KINDS, ROLES, Plan, Settings, kind, plan
from ._source import SEVERAL, VALUES, source

_BIAS_KINDS = {dtype: KINDS.index(kind(dtype)) for dtype in FLOATS}
_WORDS_IN_INDEX = {torch.int32: 1, torch.int64: 2}


def serves(encoding: Encoding, parts: Parts) -> bool:
    return plan(encoding, parts) is not None


def product(
    inputs: Tensor, encoding: Encoding, parts: Parts, bias: Tensor | None, experts: Tensor | None
) -> Tensor:
    planned = _planned(encoding, parts, may_be_stack=experts is not None)
    # A kernel checks no bounds, so whatever it would misread is refused here.
    if inputs.shape[1:] != (encoding.columns,) or not inputs.is_contiguous():
        raise ValueError(f"the inputs must be contiguous rows of {encoding.columns} values")
    tokens, bias_kind, words_between_experts = inputs.shape[0], 0, -1
    if bias is not None:
        size = planned.matrices * encoding.rows
        if bias.dtype not in _BIAS_KINDS or bias.numel() != size:
            raise ValueError(f"the bias must hold {size} floats, one for each row of each matrix")
        bias, bias_kind = bias.contiguous(), _BIAS_KINDS[bias.dtype]
    if experts is not None:
        if experts.dtype not in _WORDS_IN_INDEX or experts.shape != (tokens,):
            raise ValueError(f"the experts must be {tokens} numbers in int32 or int64, one for each input")
        words_between_experts = experts.stride(0) * _WORDS_IN_INDEX[experts.dtype]

    result = inputs.new_empty(tokens, encoding.rows)
    if not tokens:
        return result
    is_alone = tokens == 1 or experts is not None
    name, passes = ("product_of_one", tokens) if is_alone else ("product_of_several", -(-tokens // SEVERAL))
    own = (inputs, result if bias is None else bias, result if experts is None else experts)
    call = (tokens, words_between_experts, bias_kind)
    _launch(name, planned, result, parts, (*own, call), (_tiles(planned, encoding.rows), passes))
    return result


def expand(encoding: Encoding, parts: Parts, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(rows, Tensor):
        return look_up(encoding, parts, rows, dtype)
    planned = _planned(encoding, parts, may_be_stack=False)
    start, stop, step = rows.indices(encoding.rows)
    if step != 1:
        raise ValueError("a slice of rows must have no step")
    result = parts["codes"].new_empty(max(0, stop - start), encoding.columns, dtype=dtype)
    if start < stop:
        tiling = planned.settings.tiling
        tiles = _tiles(planned, stop - start + start % tiling.rows)
        grid = tiles, -(-encoding.columns // (tiling.along * tiling.run))
        _launch("expand", planned, result, parts, ((start, stop),), grid)
    return result


def look_up(encoding: Encoding, parts: Parts, numbers: Tensor, dtype: torch.dtype) -> Tensor:
    planned = _planned(encoding, parts, may_be_stack=False)
    if numbers.dtype != torch.int64 or numbers.ndim != 1 or not numbers.is_contiguous():
        raise ValueError("the rows must be named by contiguous numbers in int64")
    result = parts["codes"].new_empty(numbers.shape[0], encoding.columns, dtype=dtype)
    if count := numbers.shape[0]:
        tiling = planned.settings.tiling
        grid = -(-encoding.columns // (tiling.threads * tiling.run)), count
        _launch("look_up", planned, result, parts, (numbers,), grid)
    return result


def _planned(encoding: Encoding, parts: Parts, may_be_stack: bool) -> Plan:
    planned = plan(encoding, parts)
    if planned is None:
        raise ValueError(f"no Metal kernel reads these parts as {encoding}")
    if planned.matrices > 1 and not may_be_stack:
        raise ValueError("the parts are a stack of matrices, and no expert is chosen")
    return planned


def _tiles(planned: Plan, rows: int) -> int:
    tiling = planned.settings.tiling
    return -(-rows // (tiling.across * tiling.rows))


def _launch(
    name: str, planned: Plan, result: Tensor, parts: Parts, own: tuple[Any, ...], grid: tuple[int, int]
) -> None:
    """`grid` counts threadgroups."""
    threads = planned.settings.tiling.threads
    # Every buffer must be bound. The result stands in for those that the variant never reads.
    buffers = [parts.get(role, result) for role in ROLES]
    _kernel(name, planned.settings, result.dtype)(
        result, planned.layout, *buffers, *own, threads=(grid[0] * threads, grid[1]), group_size=(threads, 1)
    )


@functools.cache
def _kernel(name: str, settings: Settings, dtype: torch.dtype) -> Any:
    return getattr(_library(settings, dtype), name)


@functools.cache
def _library(settings: Settings, dtype: torch.dtype) -> Any:
    if dtype not in VALUES:
        raise ValueError(
            f"the Metal kernels compute with float32, float16 and bfloat16, and not with {dtype}"
        )
    return torch.mps.compile_shader(source(settings, dtype))
