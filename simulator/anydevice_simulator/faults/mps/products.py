"""Matrix products."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import host
from ..matrices import products, results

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
