"""All that autograd can ask beyond one backward pass: higher orders, forward mode and batches of gradients.

Attention is written out for a few queries at a time, as *parts* that add up to the whole. A derivative of
such a sum is another, so every order is made part by part, in memory linear in length.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from ...ops.autocast import without_autocast
from .. import _dropout
from .plan import device_tile_bytes
from .slab import Inputs, accumulation_dtype

Tensors = tuple[Tensor, ...]
Part = Callable[..., Tensors]


def is_last(gradient: Tensor) -> bool:
    """Whether a backward pass is an ordinary one, of which no derivative can follow."""
    return not (torch.is_grad_enabled() or forward_ad._current_level >= 0 or _is_batched(gradient))


def written_out(inputs: Inputs) -> Tensor:
    return torch.cat([_attend_rows(inputs, rows) for rows in _row_runs(inputs)], 1)


def gradients(inputs: Inputs, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    """Of q, k, v and the sinks."""
    found = _pull_back(_parts(inputs), _variables(inputs), (grad_out,))
    return (*found, None)[:4]


def tangent(inputs: Inputs, out: Tensor, tangents: Sequence[Tensor]) -> Tensor:
    variables = _variables(inputs)
    return _push_forward(_parts(inputs), variables, (out,), tangents[: len(variables)])[0]


def _variables(inputs: Inputs) -> Tensors:
    return inputs[:3] if inputs.sinks is None else (*inputs[:3], inputs.sinks)


def _parts(inputs: Inputs) -> list[Part]:
    def part(rows: slice, *variables: Tensor) -> Tensors:
        out = _attend_rows(Inputs(*variables, *inputs[len(variables) :]), rows)  # type: ignore[arg-type]
        return (torch.nn.functional.pad(out, (0, 0, 0, 0, rows.start, inputs.q.shape[1] - rows.stop)),)

    return [functools.partial(part, rows) for rows in _row_runs(inputs)]


def _row_runs(inputs: Inputs) -> list[slice]:
    batch, count, heads, _ = inputs.q.shape
    row_bytes = batch * heads * inputs.k.shape[1] * accumulation_dtype(inputs.q).itemsize
    size = max(1, device_tile_bytes(inputs.q.device) // max(1, row_bytes))
    return [slice(first, min(first + size, count)) for first in range(0, max(1, count), size)]


def _attend_rows(inputs: Inputs, rows: slice) -> Tensor:
    """(B, rows, H, Dv), in operators that torch can differentiate in every way."""
    dtype, device, heads = accumulation_dtype(inputs.q), inputs.q.device, inputs.q.shape[2]
    q = inputs.q[:, rows].to(dtype).transpose(1, 2)
    k, v = (x.to(dtype).repeat_interleave(heads // x.shape[2], 2).transpose(1, 2) for x in inputs[1:3])
    places = torch.arange(rows.start, rows.stop, device=device)[:, None] + inputs.offset
    ahead = torch.arange(k.shape[2], device=device) - places
    with without_autocast(device):
        scores = q @ k.mT * inputs.scale
        if inputs.softcap:
            scores = (scores / inputs.softcap).tanh() * inputs.softcap
        if inputs.slopes is not None:
            scores = scores - inputs.slopes[..., None, None] * ahead.abs()
        if (mask := inputs.mask) is not None:
            mask = mask[:, :, rows] if mask.shape[2] > 1 else mask
            scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        for reach, distance in ((inputs.left, -ahead), (inputs.right, ahead)):
            scores = scores.masked_fill(distance > reach, -math.inf) if reach >= 0 else scores
        if inputs.sinks is not None:
            scores = torch.cat([scores, inputs.sinks.to(dtype).view(-1, 1, 1).expand(*q.shape[:3], 1)], -1)
        blind = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        weights = weights if inputs.sinks is None else weights[..., :-1]
        if inputs.query_codes is not None and inputs.key_codes is not None:
            kept = _dropout.kept(inputs.query_codes[:, rows].transpose(1, 2), inputs.key_codes)
            weights = weights * kept * _dropout.gain(inputs.dropout_p)
        return (weights @ v).transpose(1, 2).to(inputs.q.dtype)


def _pull_back(parts: list[Part], variables: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Tensors:
    backwards: list[Part] = [functools.partial(_backward, part, len(variables)) for part in parts]
    # A function of our own cannot take a batch, so its graph is kept whole if one is wanted.
    if any(map(_is_batched, cotangents)):
        return _add_up(backwards, (*variables, *cotangents), torch.is_grad_enabled())
    return _Sum.apply(backwards, *variables, *cotangents)


def _push_forward(
    parts: list[Part], variables: Sequence[Tensor], outputs: Sequence[Tensor], tangents: Sequence[Tensor]
) -> Tensors:
    """A backward pass is linear in its cotangents, so its own backward pass is the forward derivative."""
    backwards: list[Part] = [functools.partial(_backward, part, len(variables)) for part in parts]
    both = [*variables, *map(torch.zeros_like, outputs)]
    if any(map(_is_batched, tangents)):
        both = [tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in both]
    return _pull_back(backwards, both, tangents)[len(variables) :]


def _backward(part: Part, count: int, *tensors: Tensor, keeps_graph: bool = True) -> Tensors:
    """The gradients of `part`. The first `count` tensors are its inputs, and the rest its cotangents."""
    with torch.enable_grad():
        variables = [tensor.view_as(tensor) for tensor in tensors[:count]]  # one tensor may be given twice
        pairs = [
            pair for pair in zip(part(*variables), tensors[count:], strict=True) if pair[0].requires_grad
        ]
        outputs, cotangents = zip(*pairs, strict=True)
        wanted = [tensor for tensor in variables if tensor.requires_grad]
        found = iter(
            torch.autograd.grad(outputs, wanted, cotangents, create_graph=keeps_graph, allow_unused=True)
        )
    results = [next(found) if tensor.requires_grad else None for tensor in variables]
    return tuple(
        torch.zeros_like(x) if grad is None else grad for x, grad in zip(variables, results, strict=True)
    )


def _add_up(backwards: list[Part], tensors: Sequence[Tensor], keeps_graph: bool) -> Tensors:
    results = (backward(*tensors, keeps_graph=keeps_graph) for backward in backwards)
    return functools.reduce(lambda totals, more: tuple(map(torch.add, totals, more)), results)


def _is_batched(tensor: Tensor) -> bool:
    return _functorch.is_legacy_batchedtensor(tensor) or _functorch.is_functorch_wrapped_tensor(tensor)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backwards: list[Part], *tensors: Tensor) -> Tensors:
        totals = _add_up(backwards, [tensor.detach().requires_grad_() for tensor in tensors], False)
        ctx.parts = backwards
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.output_count = len(totals)
        return totals

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_pull_back(ctx.parts, ctx.saved_tensors, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> Tensors:
        tensors = ctx.saved_tensors  # each gradient has the shape of its variable
        return _push_forward(ctx.parts, tensors, tensors[: ctx.output_count], tangents)
