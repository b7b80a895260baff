"""How one run of a case differs from another: a sentence for each difference."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ._meter import PRODUCTS, Costs
from ._trial import Values

# A wrapper costs a few calls even where it changes nothing, and a program in plain torch makes few itself.
_CALLS_FACTOR, _SPARE_CALLS = 1.1, 300
# Where a device's matrix products have an erratum, a guard looks at each one.
_SPARE_CALLS_A_PRODUCT = 3
# A wrapper may hold its arguments a little longer, and an allocator rounds each block up.
_PEAK_FACTOR, _SPARE_BYTES = 1.05, 2**14


def in_values(found: Values, wanted: Values, tolerance: float) -> list[str]:
    """With a tolerance of zero, tensors must be equal to the last bit."""
    differences = [f"values: only one side has {name!r}" for name in sorted(found.keys() ^ wanted.keys())]
    for name in (name for name in wanted if name in found):
        ours, theirs = _outline(found[name]), _outline(wanted[name])
        if ours != theirs:
            differences.append(f"values: {name} is {ours}, and not {theirs}")
        elif not (distance := _distance(found[name], wanted[name])) <= tolerance:
            differences.append(f"values: {name} is off by {distance:.2g} of its norm")
    return differences


def in_costs(found: Costs, wanted: Costs) -> list[str]:
    """Only what is dearer."""
    measures = (
        ("operator calls", found.operators, wanted.operators),
        ("host syncs", found.syncs, wanted.syncs),
        ("matmul shapes", Counter(found.matmul_shapes), Counter(wanted.matmul_shapes)),
        (
            "cache flushes",
            Counter(empty_cache=found.cache_flushes),
            Counter(empty_cache=wanted.cache_flushes),
        ),
    )
    dearer = [
        _excess(measure, ours, theirs) for measure, ours, theirs in measures if ours.total() > theirs.total()
    ]
    spare_calls = _SPARE_CALLS + _SPARE_CALLS_A_PRODUCT * sum(wanted.operators[name] for name in PRODUCTS)
    if found.python_calls.total() > wanted.python_calls.total() * _CALLS_FACTOR + spare_calls:
        dearer.append(_excess("Python calls", found.python_calls, wanted.python_calls))
    if found.peak_bytes > wanted.peak_bytes * _PEAK_FACTOR + _SPARE_BYTES:
        dearer.append(f"peak memory: {found.peak_bytes:,} bytes against {wanted.peak_bytes:,}")
    return dearer


def _excess(measure: str, ours: Counter[str], theirs: Counter[str]) -> str:
    return f"{measure}: {ours.total()} against {theirs.total()}, by {dict((ours - theirs).most_common(8))}"


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return [_outline(item) for item in value] if isinstance(value, list) else value


def _distance(found: Any, wanted: Any) -> float:
    """A list is taken as one vector, since a gradient that should be zero is all rounding error."""
    ours, theirs = _as_vector(found), _as_vector(wanted)
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    if is_same.all():
        return 0.0
    error, norm = (ours - theirs)[~is_same].norm().item(), theirs[theirs.isfinite()].norm().item()
    return error / norm if norm else math.inf


def _as_vector(value: Any) -> Tensor:
    parts = value if isinstance(value, list) else [value]
    tensors = [part.flatten().double() for part in parts if isinstance(part, Tensor)]
    return torch.cat(tensors) if tensors else torch.empty(0)
