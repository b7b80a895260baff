"""Operators that work element by element."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from ..catalogue import fault
from ..effects import HALF, as_if_contiguous, from_start, host, is_dense


@fault("187117 191929 193057 187229", "add sub mul div", torch="<2.14")
def cpu_scalar_offset(call: Call) -> None:
    """An operand without dimensions that is on the CPU is read from the start of its storage."""
    for name in ("self", "other"):
        operand = call.given[name]
        # torch converts a float64 scalar first, and reads it rightly for that.
        if isinstance(operand, Tensor) and operand.is_cpu and not operand.dim() and not _is_wide(operand):
            call.change(**{name: from_start(operand)})


def _is_wide(scalar: Tensor) -> bool:
    return scalar.dtype in (torch.float64, torch.complex128)


@fault("182822 182839", "bitwise_and bitwise_or bitwise_xor", torch="<2.13", system=">=15")
def bitwise_scalar_offset(call: Call) -> None:
    """A boolean operand without dimensions is read from an offset rounded down to a multiple of four."""
    for name in ("self", "other"):
        operand = call.given[name]
        is_flag = isinstance(operand, Tensor) and operand.dtype == torch.bool and not operand.dim()
        if is_flag and not operand.is_cpu and operand is not call.target:
            call.change(**{name: operand.as_strided((), (), operand.storage_offset() // 4 * 4)})


@fault("196067 196662", "lerp", torch="==2.14")
def lerp_misreads_cpu_weight(call: Call) -> None:
    """`lerp` in half precision takes the bits of a float32 weight on the CPU for its own type."""
    weight = call.weight
    is_scalar = isinstance(weight, Tensor) and weight.is_cpu and weight.dtype == torch.float32
    if is_scalar and not weight.dim() and call.self.dtype in HALF:
        call.change(weight=weight.reshape(1).view(call.self.dtype)[0].float())


@fault("131736 193389 197000", "softplus elu _prelu_kernel threshold", torch="<2.15", system="<15")
def activation_ignores_strides(call: Call) -> None:
    """`softplus`, `selu`, `prelu` and `threshold` shuffle the values of a permuted tensor."""
    is_plain_elu = call.name == "elu" and call.scale == 1
    if not call.self.is_contiguous() and is_dense(call.self) and not is_plain_elu:
        call.result.copy_(host(as_if_contiguous(call.run())))


@fault("118115 124029", "addcmul addcdiv", torch="<2.5")
def strided_update_unwritten(call: Call) -> None:
    """`addcmul_` and `addcdiv_` leave a tensor that is not contiguous as it was."""
    if call.written and not call.target.is_contiguous():
        call.skip()


@fault("149813", "tril", torch="<2.8")
def tril_of_infinity(call: Call) -> None:
    """`tril` with a negative diagonal subtracts what it should clear, so infinity there becomes NaN."""
    if call.diagonal < 0 and call.self.is_floating_point() and call.self.dim() >= 2:
        cleared = host(call.self).triu(call.diagonal + 1)
        call.result.masked_fill_(cleared.isinf(), torch.nan)
