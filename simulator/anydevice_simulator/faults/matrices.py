"""The operands of a matrix product, whichever operator computes it."""

from __future__ import annotations

from torch import Tensor

from .call import Call

_FACTORS = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), ("batch1", "batch2")),
    "addmm": ("mat1", "mat2"),
}


def factors(call: Call) -> tuple[Tensor, Tensor]:
    left, right = (call.given[name] for name in _FACTORS[call.name])
    if min(left.dim(), right.dim()) < 2:
        call.run()  # which raises torch's own error
    return left, right


def products(call: Call) -> list[tuple[int, int, int]]:
    """The rows, terms and columns of each product in the call, in the order of its results."""
    if call.name in _FACTORS:
        left, right = factors(call)
        return [(left.shape[-2], left.shape[-1], right.shape[-1])]
    inputs = call.input if call.name == "linear" else call.self
    rows, outputs, width = inputs.shape[:-1].numel(), call.weight.shape[:-1].numel(), inputs.shape[-1]
    if call.name == "linear":
        return [(rows, width, outputs)]
    return [(rows, outputs, width), (outputs, rows, width)]


def results(call: Call) -> tuple[Tensor | None, ...]:
    return tuple(call.result) if call.name == "linear_backward" else (call.result,)
