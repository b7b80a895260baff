"""How far a right kernel may stray from a more precise result."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.schemas import tensors_in

_FLOAT32_EPS = torch.finfo(torch.float32).eps
_TF32_EPS = 2**-10
# A GPU's division and roots are a few units in the last place off, and its other functions many more.
_LEAST_ROUNDING = 1e-6
_LEAST_SHARE = 5e-5
# These are computed by way of numbers near one, so a small result has the error of those.
_PASSES_THROUGH_ONE = re.compile(
    r"a?(sin|cos|tan)h?|erfc?|expm1|log(1p|2|10|it|_sigmoid.*)?|softplus|mish|[cs]?elu"
)
_SLOPE_PASSES_THROUGH_ONE = re.compile(r"(gelu|silu|mish|softplus|elu|log_sigmoid)_backward")
# Vulkan allows these an error of 4096 units in the last place, and Mesa's drivers use most of that.
_ROUGH, _ROUGH_ERROR = ("asin", "acos", "atan", "atan2"), 2**-11
_ELEMENTWISE_LISTS = re.compile(r"_foreach_(?!norm|max\b|powsum|mm)|_fused_(adam|sgd|adagrad)")
# The factor whose last dimension is summed over.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), "self"),
    **dict.fromkeys(("addmm", "_addmm_activation"), "mat1"),
    "baddbmm": "batch1",
    "addmv": "mat",
    "linear": "input",
}


class Tolerance(NamedTuple):
    # The error of storing a value, as a share of it.
    rounding: float
    # The error of computing it, as a share of what the call adds to this value and to a typical one.
    share: float
    # The most that counts as typical. An elementwise result owes nothing to a mask's -1e9 beside it.
    largest_typical: float
    # The error that is allowed whatever the value.
    floor: float


class Tolerances:
    """For the outputs of one call."""

    def __init__(self, operator: Any, given: dict[str, Any], device: torch.device) -> None:
        self._name = operator.overloadpacket.__name__.rstrip("_").removeprefix("_foreach_")
        self._is_elementwise = is_elementwise(operator)
        inputs = tensors_in(given)
        # Of the least precise operand. A scalar's dtype does not count.
        dtypes = {tensor.dtype for tensor in inputs if tensor.dim() and is_inexact(tensor.dtype)}
        self.eps = max([_FLOAT32_EPS, *(torch.finfo(dtype).eps for dtype in dtypes)])
        if _may_use_tf32(self._name, device):
            self.eps = max(self.eps, 2 * _TF32_EPS)
        # The size of the numbers that the result is computed by way of.
        self._detour = float(bool(_PASSES_THROUGH_ONE.fullmatch(self._name)))
        if _SLOPE_PASSES_THROUGH_ONE.fullmatch(self._name) and inputs[0].numel():
            self._detour = typical(inputs[0].abs(), inputs[0].dtype)
        if self._name in _PRODUCTS:
            self._longest, self._largest = given[_PRODUCTS[self._name]].shape[-1], 0
        else:
            self._longest = max([1, *(length for tensor in inputs for length in tensor.shape)])
            self._largest = max([1, *(tensor.numel() for tensor in inputs)])

    def of(self, output: Tensor) -> Tolerance | None:
        """Integers and booleans get no tolerance."""
        if not is_inexact(output.dtype):
            return None
        limits = torch.finfo(output.dtype)
        eps = max(self.eps, limits.eps)
        # Any dimension may be summed over, or all that the output lacks.
        length = 1 if self._is_elementwise else max(self._longest, self._largest // max(1, output.numel()))
        # Sums are kept in float32 at least, and their rounding errors add up as a random walk.
        share = max(eps, _LEAST_SHARE) + 2 * _FLOAT32_EPS * math.sqrt(length)
        if self._name in ("_softmax", "_safe_softmax"):  # the logarithm of its sum may be rounded too
            share += eps * math.log(length)
        # A device may flush the smallest numbers to zero.
        floor = max(limits.tiny, 2 * eps * self._detour)
        floor = max(floor, _ROUGH_ERROR) if self._name in _ROUGH else floor
        if self._name.startswith("_fft") and output.numel():  # each value owes an error to the highest peak
            floor = max(floor, 2 * eps * float(output.abs().nan_to_num(0, 0, 0).max()))
        return Tolerance(max(2 * eps, _LEAST_ROUNDING), share, 1 if self._is_elementwise else math.inf, floor)


def is_elementwise(operator: Any) -> bool:
    return torch.Tag.pointwise in operator.tags or bool(_ELEMENTWISE_LISTS.match(operator.__name__))


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def typical(sizes: torch.Tensor, dtype: torch.dtype) -> float:
    """The mean size, without the huge values that a mask uses in place of infinity."""
    moderate = sizes < torch.finfo(dtype).max / 4
    return float(sizes.where(moderate, 0).sum(dtype=torch.float64)) / max(1, int(moderate.sum()))


def allowed_error(expected: torch.Tensor, before: Any, dtype: torch.dtype, tolerance: Any) -> torch.Tensor:
    """An update in place is judged by its own size, or a small step of an optimizer could go missing."""
    rounding, share, largest, floor = tolerance
    size = expected.abs().nan_to_num(0, 0, 0)
    change = size if before is None else torch.fmin(size, (expected - before).abs())
    return rounding * size + share * (change + min(typical(change, dtype), largest)) + floor


def distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Zero where both overflow the same way or both are NaN, and infinite where only one is NaN."""
    if not (actual.is_floating_point() or actual.is_complex()):
        return (actual.double() - expected.double()).abs().clamp(min=1) * (actual != expected)
    if actual.is_complex():
        parts = (torch.view_as_real(each.resolve_conj()) for each in (actual, expected))
        gaps = distance(*parts).amax(-1)
        return gaps.masked_fill(~actual.isfinite() & ~expected.isfinite(), 0)
    largest, wide = torch.finfo(actual.dtype).max, torch.promote_types(expected.dtype, torch.float32)
    largest = min(largest, torch.finfo(wide).max)
    left, right = (each.to(wide).clamp(-largest, largest) for each in (actual, expected))
    gaps = (left - right).abs().nan_to_num(torch.inf, torch.inf)
    return gaps.masked_fill(left.isnan() & right.isnan(), 0)


def _may_use_tf32(name: str, device: torch.device) -> bool:
    """A device that has TF32 uses it for convolutions by default."""
    switches = getattr(getattr(torch.backends, device.type, None), "matmul", None)
    if switches is None or "convolution" in name:
        return switches is not None
    try:
        return (name in _PRODUCTS or "attention" in name) and bool(switches.allow_tf32)
    except RuntimeError:  # it was set by its newer name
        return True
