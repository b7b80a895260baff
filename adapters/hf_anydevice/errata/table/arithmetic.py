"""Operators that work element by element."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.layouts import on_contiguous
from ..row import Erratum, Known, Mend
from ._common import TORCH, given, has_strided_input, numbers

# The reports name the first four. The faulty line serves every kernel of two operands.
_BINARY = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor div.Tensor_mode floor_divide remainder.Tensor fmod.Tensor
    pow.Tensor_Tensor maximum minimum fmax fmin atan2 hypot copysign.Tensor lerp.Tensor
    eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor
"""


def _has_offset_cpu_scalar(*operands: Any, **_: Any) -> bool:
    for operand in operands:
        if isinstance(operand, Tensor) and operand.is_cpu and operand.storage_offset():
            return True
    return False


def _has_offset_flag(*operands: Any, **_: Any) -> bool:
    for operand in operands:
        if isinstance(operand, Tensor) and not operand.dim() and operand.storage_offset():
            return True
    return False


def _with_scalars_copied(operator: Any, *operands: Any, **options: Any) -> Tensor:
    copied = (part.clone() if isinstance(part, Tensor) and not part.dim() else part for part in operands)
    return operator.overloadpacket(*copied, **options)  # the other operand may have arrived as a number


def _probe_cpu_scalar(device: torch.device) -> Any:
    values, scalar = numbers(device, 8), torch.arange(1, 9, dtype=torch.float32)[4]
    return values * scalar, scalar - values


def _probe_flag(device: torch.device) -> Any:
    flags = given(device, [False, True, True, False], torch.bool)
    return flags & flags[1], flags | flags[1], flags ^ flags[1]


def _has_cpu_weight(start: Tensor, end: Tensor, weight: Any, **_: Any) -> bool:
    return isinstance(weight, Tensor) and weight.is_cpu and not weight.dim() and weight.dtype != start.dtype


def _probe_lerp(device: torch.device) -> Tensor:
    start, end = (numbers(device, 8, dtype=torch.float16, seed=seed) for seed in range(2))
    weight = torch.tensor(0.1, dtype=torch.float32)
    return start.lerp(end, 0.1 if start.is_cpu else weight)  # an older CPU kernel refuses the tensor


def _elementwise_on_contiguous(operator: Any, first: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """The result keeps the first operand's order in memory, as torch's does."""
    result = on_contiguous(operator, first, *arguments, **options)
    return (
        torch.empty_like(first, dtype=result.dtype).copy_(result) if result.shape == first.shape else result
    )


def _probe_softplus(device: torch.device) -> Any:
    values = numbers(device, 3, 5).T
    return functional.softplus(values), torch.ops.aten.softplus_backward(values, values, 1, 20)


def _probe_activations(device: torch.device) -> Any:
    values, slope = numbers(device, 3, 5).T, given(device, [0.25])
    return functional.selu(values), functional.prelu(values, slope), functional.threshold(values, 0.1, 2)


def _probe_update(device: torch.device) -> Any:
    step, divisor = numbers(device, 6, 8), given(device, [[2] * 8] * 6)
    return numbers(device, 8, 6).T.addcmul_(step, step), numbers(device, 8, 6).T.addcdiv_(step, divisor)


ERRATA = [
    Erratum(
        "cpu-scalar-offset",
        "mps",
        f"{TORCH}/issues/187117",
        fault="Arithmetic with one entry of a CPU tensor, such as `latents * sigmas[i]`, uses entry 0 "
        "instead.",
        remedy="The entry is copied first.",
        known=Known("<2.14"),
        mends=[Mend(_BINARY, _has_offset_cpu_scalar, _with_scalars_copied)],
        probe=_probe_cpu_scalar,
    ),
    Erratum(
        "bitwise-scalar-offset",
        "mps",
        f"{TORCH}/issues/182822",
        fault="Bitwise logic with one entry of a device tensor, such as `mask & done[i]`, uses entry 0 "
        "instead.",
        remedy="The entry is copied first.",
        known=Known("<2.13", ">=15"),
        mends=[
            Mend(
                "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor",
                _has_offset_flag,
                _with_scalars_copied,
            )
        ],
        probe=_probe_flag,
    ),
    Erratum(
        "lerp-cpu-weight",
        "mps",
        f"{TORCH}/issues/196067",
        fault="`lerp` of half-precision tensors misreads a float32 weight that is a CPU scalar.",
        remedy="The weight is passed as a number.",
        known=Known(">=2.14,<2.15"),
        mends=[
            Mend("lerp.Tensor", _has_cpu_weight, lambda _, start, end, weight: start.lerp(end, weight.item()))
        ],
        probe=_probe_lerp,
    ),
    Erratum(
        "strided-softplus",
        "mps",
        f"{TORCH}/issues/131736",
        fault="`softplus` of a permuted tensor, and its gradient, give zeros or shuffled values.",
        remedy="The tensor is made contiguous first.",
        known=Known("<2.15", "<15"),
        mends=[Mend("softplus softplus_backward", has_strided_input, _elementwise_on_contiguous)],
        probe=_probe_softplus,
    ),
    Erratum(
        "strided-activations",
        "mps",
        f"{TORCH}/issues/131736",
        fault="`selu`, `prelu` and `threshold` of a permuted tensor give zeros or shuffled values.",
        remedy="The tensor is made contiguous first.",
        known=Known("<2.5"),
        mends=[Mend("elu _prelu_kernel threshold", has_strided_input, _elementwise_on_contiguous)],
        probe=_probe_activations,
    ),
    Erratum(
        "strided-update",
        "mps",
        f"{TORCH}/issues/118115",
        fault="`addcmul_` and `addcdiv_`, by which Adam steps, leave a transposed weight unchanged.",
        remedy="The result is computed apart and copied in.",
        known=Known("<2.5"),
        mends=[Mend("addcmul addcdiv", has_strided_input, _elementwise_on_contiguous)],
        probe=_probe_update,
    ),
]
