"""`rms_norm` as one kernel, as a card has it, so that a fault can strike its backward pass."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import native
from ..native import ops

aten = torch.ops.aten


def install() -> None:
    if hasattr(aten, "_fused_rms_norm_backward"):
        native.register({"_fused_rms_norm": _forward, "_fused_rms_norm_backward": _backward}, "CUDA")


def _forward(
    inputs: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, ...]:
    hosted = weight if weight is None else ops.on_host(weight)
    results = aten._fused_rms_norm(ops.on_host(inputs), shape, hosted, eps)
    return tuple(ops.on_card(part, inputs.device.index) for part in results)


def _backward(
    grad: Tensor, inputs: Tensor, shape: list[int], factor: Tensor, weight: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    dims = list(range(-len(shape), 0))
    grad, normalized = grad.to(factor.dtype), inputs * factor
    weighted = grad if weight is None else grad * weight
    of_inputs = (weighted - normalized * (weighted * normalized).mean(dims, keepdim=True)) * factor
    return (
        of_inputs.to(inputs.dtype) if wanted[0] else None,
        (grad * normalized).sum_to_size(shape).to(weight.dtype) if weight is not None and wanted[1] else None,
    )
