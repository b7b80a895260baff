"""Operators that pick, place or join elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, inf

from ...ops.layouts import fresh, on_contiguous, on_copies, through_a_copy
from ...ops.slices import rows_within, slices
from .. import limits
from ..row import Erratum, Known, Mend
from ._common import TORCH, always, given, has_strided_input, has_strided_target, numbers


def _look_up_in_slices(operator: Any, table: Tensor, dim: int, index: Tensor) -> Tensor:
    parts = list(slices(len(table), rows_within(limits.INT32 - 1, table[0].numel())))
    if dim % table.dim():
        return torch.cat([operator(table[part], dim, index) for part in parts])
    # An index beyond either end is passed on, so that the kernel still refuses it.
    found = operator(table[parts[0]], 0, index.clamp(max=parts[0].stop - 1))
    for part in parts[1:]:
        inside = (index - part.start).clamp(0, None if part is parts[-1] else part.stop - part.start - 1)
        is_here = (index >= part.start).view(-1, *[1] * (table.dim() - 1))
        found = torch.where(is_here, operator(table[part], 0, inside), found)
    return found


def _join_by_copies(operator: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [tensor for tensor in tensors if tensor.shape != (0,)]
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    joined = parts[0].new_empty(shape, dtype=dtype)
    places = joined.split([part.shape[dim] for part in parts], dim)
    if any(place.shape != part.shape for place, part in zip(places, parts, strict=True)):
        return operator(tensors, dim)  # which raises
    for place, part in zip(places, parts, strict=True):
        for rows in slices(len(part), rows_within(limits.INT32 // 2, place.stride(0))):
            place[rows].copy_(part[rows])
    return joined


def _probe_scatter_add(device: torch.device) -> Tensor:
    totals = numbers(device, 2, 4)
    totals[1].scatter_add_(0, given(device, [3, 2], torch.int64), given(device, [5, 7]))
    return totals


def _probe_index_add(device: torch.device) -> Tensor:
    totals, terms = numbers(device, 3, 4, 5).transpose(0, 1), numbers(device, 3, 2, 5).transpose(0, 1)
    return totals.index_add_(0, given(device, [1, 3], torch.int64), terms)


def _probe_masked_fill(device: torch.device) -> Any:
    mask = given(device, [[True, False, False]] * 4, torch.bool)
    return numbers(device, 3, 4).T.masked_fill_(mask, 5), numbers(device, 4, 6)[:, ::2].masked_fill_(mask, 5)


def _probe_masked_scatter(device: torch.device) -> Any:
    calls = [
        (numbers(device, 2, 3), given(device, [True, False, True], torch.bool), numbers(device, 2, 4)),
        (numbers(device), given(device, True, torch.bool), numbers(device, 1)),
    ]
    for target, mask, source in calls:
        target.masked_scatter_(mask, source)
    return calls


def _scatter_from_copies(operator: Any, target: Tensor, *operands: Tensor) -> Tensor:
    return target.copy_(on_copies(operator, target, *operands).view(target.shape))


def _probe_triangular_solve(device: torch.device) -> Tensor:
    system = given(device, [[2, 1, 3], [0, 4, 1], [0, 0, 5]])
    return torch.linalg.solve_triangular(system.T, numbers(device, 2, 3).T, upper=False)


ERRATA = [
    Erratum(
        "lookup-in-huge-table",
        "mps",
        f"{TORCH}/issues/188756",
        fault="`embedding` and `index_select` return zeros for the rows past a table's first 2³¹ elements.",
        remedy="The rows are looked up in slices of the table.",
        known=Known("<2.14"),
        mends=[
            Mend(
                "index_select",
                lambda table, *_, **__: table.numel() > limits.INT32,
                _look_up_in_slices,
                elements=limits.INT32,
            )
        ],
    ),
    Erratum(
        "huge-concatenation",
        "mps",
        f"{TORCH}/issues/189960",
        fault="`cat` writes what lies past 2³¹ elements in front of its result, over other tensors.",
        remedy="The parts are copied into the result one by one.",
        known=Known("<2.15"),
        mends=[Mend("cat", always, _join_by_copies, elements=limits.INT32 + 1)],
    ),
    Erratum(
        "scatter-add-at-offset",
        "mps",
        f"{TORCH}/issues/163327",
        fault="`scatter_add_` leaves a slice unchanged unless it starts at the start of its tensor.",
        remedy="It adds to a copy, which is copied back.",
        known=Known(),
        mends=[Mend("scatter_add_", lambda target, *_: target.storage_offset(), through_a_copy)],
        probe=_probe_scatter_add,
    ),
    Erratum(
        "strided-index-add",
        "mps",
        f"{TORCH}/issues/176159",
        fault="`index_add_` leaves a permuted tensor unchanged.",
        remedy="It adds to a copy, which is copied back.",
        known=Known(system="<15"),
        mends=[Mend("index_add_", has_strided_target, through_a_copy)],
        probe=_probe_index_add,
    ),
    Erratum(
        "strided-masked-fill",
        "mps",
        f"{TORCH}/pull/176171",
        fault="`masked_fill` writes wrongly to a tensor that is not contiguous.",
        remedy="It fills a copy, which is copied back.",
        known=Known("<2.12"),
        mends=[Mend("masked_fill_.Scalar masked_fill_.Tensor", has_strided_target, through_a_copy)],
        probe=_probe_masked_fill,
    ),
    Erratum(
        "masked-scatter-side-effect",
        "mps",
        f"{TORCH}/pull/175622",
        fault="`masked_scatter` changes an operand that it should only read.",
        remedy="It is given copies.",
        known=Known("<2.12"),
        mends=[Mend("masked_scatter_", always, _scatter_from_copies)],
        probe=_probe_masked_scatter,
    ),
    Erratum(
        "tril-of-infinity",
        "mps",
        f"{TORCH}/issues/149813",
        fault="`tril` with a negative diagonal gives NaN where it should replace infinity by zero.",
        remedy="`triu` of the transposed matrix is taken instead.",
        known=Known("<2.8"),
        mends=[
            Mend(
                "tril",
                lambda matrix, diagonal=0, **_: (
                    diagonal < 0 and matrix.dim() > 1 and matrix.is_floating_point()
                ),
                lambda _, matrix, diagonal: fresh(matrix.mT.triu(-diagonal).mT),
            )
        ],
        probe=lambda device: given(device, [[-inf] * 3] * 3).tril(-1),
    ),
    Erratum(
        "strided-triangular-solve",
        "mps",
        f"{TORCH}/pull/176335",
        fault="`solve_triangular` misreads operands that are not contiguous.",
        remedy="They are made contiguous first.",
        known=Known("<2.12"),
        mends=[Mend("linalg_solve_triangular", has_strided_input, on_contiguous)],
        probe=_probe_triangular_solve,
    ),
]
