"""Kernels that accelerators have and the CPU has not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .native import ops

aten = torch.ops.aten
Kernels = dict[str, Callable[..., Any]]


def histc(values: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """The CPU's refuses integers."""
    host = ops.on_host(values)
    counts = torch.histc(host if host.is_floating_point() else host.double(), bins, low, high)
    return ops.on_card(counts.to(values.dtype), values.device.index)


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = inputs + hidden if input_bias is None else inputs + input_bias + hidden + hidden_bias
    admit, keep, candidate, emit = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Any = None
) -> tuple[Tensor, Tensor]:
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    width = state.shape[1]
    reset, update = (inputs + hidden)[:, : 2 * width].sigmoid().chunk(2, dim=1)
    candidate = torch.tanh(inputs[:, 2 * width :] + reset * hidden[:, 2 * width :])
    return update * state + (1 - update) * candidate, candidate


def _softmax(op: Any, values: Tensor, dim: int, half_to_float: bool) -> Tensor:
    host = ops.on_host(values)
    return ops.on_card(op(host.float() if half_to_float else host, dim, False), values.device.index)


def _softmax_backward(op: Any, grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    result = op(ops.on_host(grad), ops.on_host(output), dim, grad.dtype)
    return ops.on_card(result.to(input_dtype), grad.device.index)


def _product_as(product: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    *factors, dtype = arguments
    if dtype != torch.float32 and dtype != factors[-1].dtype:
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    with torch._C._DisableAutocast():
        return product(*(factor.to(dtype) for factor in factors), **options)


# torch calls these on CUDA and on plug-ins, though not on MPS.
RECURRENT_FORMULAS: Kernels = {"_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}
CARD_KERNELS: Kernels = {
    "histc": histc,
    "record_stream": lambda tensor, stream: None,
    **{
        f"_use_{library}_ctc_loss{overload}": lambda *arguments: False
        for library in ("cudnn", "miopen")
        for overload in ("", ".Tensor")
        if hasattr(aten, f"_use_{library}_ctc_loss")
    },
}
CUDA_KERNELS: Kernels = {
    **CARD_KERNELS,
    **{name: functools.partial(_softmax, getattr(aten, name)) for name in ("_softmax", "_log_softmax")},
    **{
        name: functools.partial(_softmax_backward, getattr(aten, name))
        for name in ("_softmax_backward_data", "_log_softmax_backward_data")
    },
    **{
        f"{product.__name__}.{overload}": functools.partial(_product_as, product)
        for product in (torch.mm, torch.bmm, torch.addmm, torch.baddbmm)
        for overload in ("dtype", "dtype_out")
        if overload in aten.mm.overloads()
    },
}
