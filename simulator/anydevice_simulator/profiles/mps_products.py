"""Matrix products on M1 and M2, which read past their operands when a sum is long (pytorch issue 195163)."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .. import native, releases
from ..native import ops

aten = torch.ops.aten
_FAULTY_LENGTH, _SHORTEST_SIDE = 32_767, 16


def install() -> None:
    flat = () if releases.MPS_MENDS_FLAT_PRODUCTS() else ("mm", "addmm", "addmm_")
    for name in (*flat, "bmm", "baddbmm", "baddbmm_"):
        for overload in {"default", "out"}.intersection(getattr(aten, name).overloads()):
            operator = getattr(getattr(aten, name), overload)
            native.replace(operator, functools.partial(_product, operator), "MPS")
    if hasattr(torch.library, "get_kernel"):  # as Metal has them, so that no other product's kernel is asked
        native.register({"linear": _linear, "linear_backward": _linear_backward}, "MPS")


def _product(operator: Any, *operands: Tensor, **options: Any) -> Tensor:
    if len({operand.device for operand in operands}) > 1:
        raise RuntimeError("Expected all tensors to be on the same device.")
    target = options.get("out", operands[0] if operator._schema.is_mutable else None)
    options.pop("out", None)
    name = operator.overloadpacket.__name__.rstrip("_")
    result = _over_read(getattr(torch, name)(*map(ops.on_host, operands), **options), operands[-1].shape[-2])
    return result if target is None else target.resize_(result.shape).copy_(result)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    hosted = (part if part is None else ops.on_host(part) for part in (inputs, weight, bias))
    result = aten.linear(*hosted)
    return _over_read(result.view(-1, len(weight)), weight.shape[-1]).view(result.shape).detach()


def _linear_backward(inputs: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Any, ...]:
    rows, grads = (ops.on_host(part).reshape(-1, part.shape[-1]) for part in (inputs, grad))
    return (
        _over_read(grads @ ops.on_host(weight), len(weight)).view(inputs.shape) if wanted[0] else None,
        _over_read(grads.T @ rows, len(rows)) if wanted[1] else None,
        ops.on_card(grads.sum(0), 0) if wanted[2] else None,
    )


def _over_read(result: Tensor, terms: int) -> Tensor:
    """What lies behind the operands is taken never to be zero."""
    is_mended = result.dim() == 2 and releases.MPS_MENDS_FLAT_PRODUCTS()
    if terms >= _FAULTY_LENGTH and min(result.shape[-2:]) >= _SHORTEST_SIDE and not is_mended:
        result += result.abs().mean() / 4
    return ops.on_card(result, 0)
