"""Operators that reduce, scan or order a dimension."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nan

from .. import limits
from ..row import Erratum, Known, Mend, When
from ._common import HALVES, TORCH, always, given, numbers

_LOW_BITS = 2**32 - 1
# The report's tensor has 3.7 million elements. It gives no threshold, so this one is cautious.
_MANY = 2**15
_WARP_SORT = 256


def _extreme_by_halves(operator: Any, values: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    """The upper halves are compared as int32. The lower are never negative, so a stray 0 is harmless."""
    is_least = "min" in operator.__name__
    values = ~values if is_least else values
    upper = (values >> 32).int()
    top = upper.amax(dim, keepdim=True)
    lower = (values & _LOW_BITS).masked_fill(upper != top, 0).amax(dim, keepdim)
    greatest = top.view(lower.shape).long() * (_LOW_BITS + 1) + lower
    return ~greatest if is_least else greatest


def _probe_extremes(device: torch.device) -> Any:
    positive, negative = (given(device, range(sign, 101 * sign, sign), torch.int64) for sign in (1, -1))
    return negative.amax(), positive.amin(), negative.max(), positive.min()


def _spread_by_means(
    operator: Any, values: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    wide = values.float()
    mean = wide.mean(dim or None, keepdim=True)
    freedom = max(0, values.numel() // mean.numel() - (1 if correction is None else correction))
    spread = (wide - mean).square_().sum(dim or None, keepdim=keepdim).div_(freedom)
    spread = (spread.sqrt_() if operator.__name__.startswith("std") else spread).to(values.dtype)
    return (spread, mean.view(spread.shape).to(values.dtype)) if "_mean" in operator.__name__ else spread


def _is_along_outer_dimension(values: Tensor, dim: int = -1, **_: Any) -> bool:
    return values.dim() > 4 and -values.dim() <= dim < values.dim() and dim % values.dim() < values.dim() - 4


def _in_three_dimensions(operator: Any, values: Tensor, dim: int = -1, **options: Any) -> Any:
    dim %= values.dim()
    folded = values.reshape(
        math.prod(values.shape[:dim]), values.shape[dim], math.prod(values.shape[dim + 1 :])
    )
    result = operator(folded, dim=1, **options)
    if isinstance(result, Tensor):
        return result.reshape(values.shape)
    return tuple(part.reshape(values.shape) for part in result)


def _sorts_many_columns(values: Tensor, dim: int = -1, **_: Any) -> bool:
    if values.numel() <= limits.SORTED_COLUMNS or not -values.dim() <= dim < values.dim():
        return False
    return (
        dim % values.dim() < values.dim() - 1 and values.numel() > limits.SORTED_COLUMNS * values.shape[dim]
    )


def _probe_columns(device: torch.device) -> Tensor:
    values = numbers(device, 3, limits.SORTED_COLUMNS + 1)
    return values.gather(0, values.argsort(dim=0).clamp(0, 2))


def _probe_sort(device: torch.device) -> Any:
    flags = given(device, [True, False, True, False, True], torch.bool)
    parts = flags, given(device, [1, nan, 2, nan, 3]), given(device, [1, 2**31 - 1, 2], torch.int32)
    return [part.sort().indices.cpu().sort().values for part in parts]  # each place once, in whichever order


def _probe_unique(device: torch.device) -> Any:
    keys = torch.randint(2**28, 2**28 + 2**19, (2**20,), generator=torch.Generator().manual_seed(0))
    return keys.to(device).unique(return_inverse=True)


def _length(values: Tensor, dim: int) -> int:
    return values.shape[dim] if -values.dim() <= dim < values.dim() else 0


def _is_long_half(values: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> bool:
    return values.dtype in HALVES and _length(values, dim) > _WARP_SORT


def _top_in_float32(operator: Any, values: Tensor, *arguments: Any) -> Any:
    top, places = operator(values.float(), *arguments)
    return top.to(values.dtype), places


def _probe_half_top(device: torch.device) -> bool:
    scores = numbers(device, 256, 384, dtype=torch.bfloat16)
    first, *others = (scores.topk(8).indices.cpu() for _ in range(6))
    return all(torch.equal(first, other) for other in others)


def _is_short_integer(values: Tensor, k: int, dim: int = -1, *_: Any, **__: Any) -> bool:
    return not values.is_floating_point() and 0 < k <= _length(values, dim) <= _WARP_SORT


def _top_by_sorting(_: Any, values: Tensor, k: int, dim: int = -1, largest: bool = True, *__: Any) -> Any:
    ordered = values.sort(dim=dim, descending=largest, stable=True)
    return tuple(part.narrow(dim, 0, k).contiguous() for part in ordered)


def _probe_integer_top(device: torch.device) -> Any:
    negative, positive = (given(device, range(sign, 101 * sign, sign), torch.int32) for sign in (-1, 1))
    return negative.topk(5), positive.topk(5, largest=False)


def _softmax_by_parts(operator: Any, scores: Tensor, dim: int, half_to_float: bool) -> Tensor:
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True) if wide.numel() else wide
    weights = shifted.exp()
    total = weights.sum(dim, keepdim=True)
    result = shifted - total.log() if "log" in operator.__name__ else weights / total
    return (result if half_to_float else result.to(scores.dtype)).contiguous()


def probe_softmax(device: torch.device) -> Any:
    return [
        (scores.softmax(1), scores.log_softmax(1)) for scores in (numbers(device, 2, n) for n in (300, 1000))
    ]


ERRATA = [
    Erratum(
        "extremes-of-int64",
        "mps",
        f"{TORCH}/pull/191104",
        fault="The greatest of int64 values that are all negative, or the least of positive ones, comes out "
        "as 0.",
        remedy="The values' upper and lower halves are compared apart.",
        known=Known(">=2.13,<2.14"),
        mends=[
            Mend(
                "amax amin max min",
                lambda values, *_, **__: values.dtype == torch.int64 and values.numel() > 1,
                _extreme_by_halves,
            )
        ],
        probe=_probe_extremes,
    ),
    Erratum(
        "large-variance",
        "mps",
        f"{TORCH}/issues/197235",
        fault="`var` and `std` of a large tensor are now and then wrong while other processes use the GPU.",
        remedy="They are computed from the squared differences to the mean.",
        known=Known("<2.15", ">=27"),
        mends=[
            Mend(
                "var.correction std.correction var_mean.correction std_mean.correction",
                lambda values, *_, **__: values.numel() >= _MANY and values.is_floating_point(),
                _spread_by_means,
            )
        ],
    ),
    Erratum(
        "scan-along-outer-dimension",
        "mps",
        f"{TORCH}/issues/187105",
        fault="`cumsum`, `cumprod` and `sort` end the process along a dimension that is not among the last "
        "four.",
        remedy="The tensor is folded to three dimensions.",
        known=Known("<2.14"),
        mends=[Mend("cumsum cumprod sort.stable", _is_along_outer_dimension, _in_three_dimensions)],
    ),
    Erratum(
        "sort-of-many-columns",
        "mps",
        f"{TORCH}/issues/183885",
        fault="Sorts of more than 2²² columns at once give wrong indices.",
        remedy="The CPU computes such calls.",
        known=Known("<2.14"),
        mends=[Mend("sort.stable", _sorts_many_columns)],
        probe=_probe_columns,
        when=When.FIRST_TRIGGER,
    ),
    Erratum(
        "sort-of-extremes",
        "mps",
        f"{TORCH}/pull/184620",
        fault="Sorts give indices out of range for `True`, NaN and the largest integer.",
        remedy="The CPU computes such calls.",
        known=None,
        mends=[Mend("sort.stable", always)],
        probe=_probe_sort,
    ),
    Erratum(
        "unique-of-large-integers",
        "mps",
        f"{TORCH}/issues/195595",
        fault="Calls of `unique` give a wrong inverse for int64 values above 2²⁴.",
        remedy="The CPU computes such calls.",
        known=Known("<2.14"),
        mends=[
            Mend(
                "_unique _unique2",
                lambda values, ordered=True, inverse=False, *_: inverse and values.dtype == torch.int64,
            )
        ],
        probe=_probe_unique,
        when=When.FIRST_TRIGGER,
    ),
    Erratum(
        "half-topk-varies",
        "rocm",
        f"{TORCH}/issues/196177",
        fault="`topk` of more than 256 half-precision values gives other indices from call to call.",
        remedy="It runs in float32.",
        known=Known("<2.15"),
        mends=[Mend("topk", _is_long_half, _top_in_float32)],
        probe=_probe_half_top,
    ),
    Erratum(
        "integer-topk-padding",
        "rocm",
        f"{TORCH}/pull/182212",
        fault="`topk` of 256 integers or fewer pads them with zeros, which can win.",
        remedy="The integers are sorted instead.",
        known=Known("<2.13", ">=7"),
        mends=[Mend("topk", _is_short_integer, _top_by_sorting)],
        probe=_probe_integer_top,
    ),
    Erratum(
        "softmax-sums-to-half",
        "rocm",
        f"{TORCH}/issues/186229",
        fault="On one build, `softmax` summed to about a half.",
        remedy="It is computed from `exp` and `sum`.",
        known=None,
        mends=[Mend("_softmax _log_softmax", always, _softmax_by_parts)],
        probe=probe_softmax,
    ),
]
