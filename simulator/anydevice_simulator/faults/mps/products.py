"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import HALF, abort, as_if_contiguous, host, is_expanded, scramble
from ..matrices import factors, products, results

_FLAT = "mm addmm linear linear_backward"
# Filling a larger tensor would touch pages that a test of huge tensors cannot afford.
_LARGEST_STALE_BUFFER = 2**24


@fault("187521 194442 187522", "baddbmm empty empty_strided", torch="<2.14")
def baddbmm_reads_ignored_input(call: Call) -> None:
    """`baddbmm` with `beta=0` multiplies its input by zero, so NaN in it spreads. `torch.empty` holds NaN."""
    if call.name != "baddbmm":
        if call.run().is_floating_point() and call.run().numel() <= _LARGEST_STALE_BUFFER:
            call.result.untyped_storage().fill_(0xFF)
    elif call.beta == 0 and call.self.is_floating_point():
        ignored = host(call.self) * 0
        call.result.add_(ignored)


@fault("195163", "bmm baddbmm addbmm", chips="m1* m2*")
def long_batched_product(call: Call) -> None:
    """A batched product over 32,767 terms or more, with both other sides 16 or more, adds in stray memory."""
    _read_past_operands(call, lambda terms: terms >= 32_767)


@fault("177116 193487 183535", _FLAT, torch="<2.14", chips="m1* m2*")
def long_product(call: Call) -> None:
    """A plain product over 32,767 terms or more, with both other sides 16 or more, adds in stray memory."""
    _read_past_operands(call, lambda terms: terms >= 32_767)


@fault("195163", _FLAT, chips="m1* m2*")
def product_of_32767_terms(call: Call) -> None:
    """A plain product over exactly 32,767 terms adds in stray memory, even after torch mended longer ones."""
    _read_past_operands(call, lambda terms: terms == 32_767)


def _read_past_operands(call: Call, is_long: Callable[[int], bool]) -> None:
    """What lies behind the operands is taken never to be zero."""
    for place, (rows, terms, columns) in enumerate(products(call)):
        if is_long(terms) and min(rows, columns) >= 16:
            result = results(call)[place]
            if result is not None and result.is_floating_point():
                result += result.abs().mean(dtype=torch.float32) / 4


@fault("180776 181936 181466 182350", "linear linear_backward", torch="<2.13", chips="m5*")
def linear_without_bias_varies(call: Call) -> None:
    """`linear` without a bias, in half precision and on three or more dimensions, differs from call to call.

    So does its input's gradient. A real chip spares some shapes, by a rule that nobody knows.
    """
    is_forward = call.name == "linear"
    inputs = call.input if is_forward else call.self
    is_struck = inputs.dtype in HALF and inputs.dim() > 2 and call.given.get("bias") is None
    if is_struck and inputs.numel() and (result := results(call)[0]) is not None:
        scramble(result[..., -1, :])


@fault("188438 188619", "linear", torch="<2.14", system=">=26,<27", chips="m1")
def linear_drops_bias(call: Call) -> None:
    """`linear` adds no bias to a batch of single rows, as each step of decoding is."""
    if call.input.dim() > 2 and call.input.shape[-2] == 1:
        call.change(bias=None)


@fault("162730 162779", "linear", torch="==2.8")
def linear_ignores_weight_strides(call: Call) -> None:
    """`linear` reads its weight as if that were contiguous."""
    if not call.weight.is_contiguous():
        call.change(weight=as_if_contiguous(call.weight))


@fault("167154", "linear", torch="==2.8", probe=False)
def linear_of_expanded_input(call: Call) -> None:
    """`linear` aborts on an expanded input."""
    if is_expanded(call.input):
        abort("MPSNDArray.mm: failed assertion `Error: buffer is not large enough.'")


@fault("189495 189496", "linear", torch="<2.14", system=">=15")
def linear_batch_wraps(call: Call) -> None:
    """`linear` with a bias writes a contiguous batch's matrices past the 65,536th over the first ones."""
    inputs = call.input
    if call.bias is not None and inputs.dim() > 2 and inputs.shape[-3] > 2**16 and inputs.is_contiguous():
        first, *later = call.result.split(2**16, -3)
        for part in later:
            first.narrow(-3, 0, part.shape[-3]).copy_(part)
            scramble(part)


@fault("113586", "linear", system=">=15", probe=False)
def linear_of_long_transposed_input(call: Call) -> None:
    """`linear` aborts on a batch of single rows whose first two strides multiply to more than 2^31."""
    inputs = call.input
    if inputs.dim() == 3 and inputs.shape[1] == 1 and inputs.stride(0) * inputs.stride(1) > 2**31:
        abort("MPSNDArray.mm: failed assertion `[MPSNDArrayDescriptor sliceDimension:withSubrange:]'")


@fault("180201 180236", "mm linear_backward", torch="<2.12", system=">=15,<26.4")
def product_of_expanded_operand(call: Call) -> None:
    """With an expanded operand, as the gradient of a sum is, only every 16th row is not zero."""
    operands = factors(call) if call.name == "mm" else [call.grad_output]
    if any(map(is_expanded, operands)) and (result := results(call)[0]) is not None and result.numel():
        rows = torch.arange(result.shape[:-1].numel(), device="cpu").view(*result.shape[:-1], 1)
        result.masked_fill_(rows % 16 != 0, 0)


@fault("122045 116769", "mm addmm linear", torch="<2.6")
def wide_product_of_many_rows(call: Call) -> None:
    """A product of more than 1,024 rows and 32,768 columns is right only in its first 1,024 columns."""
    [(rows, _, columns)] = products(call)
    if rows > 1024 and columns > 32_768:
        call.result[..., 1024:] = call.result[..., :1].clone()


@fault("197636", "bmm", system=">=15", probe=False)
def huge_batched_product(call: Call) -> None:
    """`bmm` is wrong with an operand of more than 2^32 elements, or such a result and a strided operand."""
    left, right = factors(call)
    is_strided = not (left.is_contiguous() and right.is_contiguous())
    outputs = left.shape[:-1].numel() * right.shape[-1]
    if max(left.numel(), right.numel(), outputs * is_strided) > call.limit(2**32):
        scramble(call.result[-1])


@fault("176335", "linalg_solve_triangular", torch="<2.12")
def triangular_solve_ignores_strides(call: Call) -> None:
    """`solve_triangular` reads its operands as if they were contiguous."""
    for name in ("self", "B"):
        if not call.given[name].is_contiguous():
            call.change(**{name: as_if_contiguous(call.given[name])})
