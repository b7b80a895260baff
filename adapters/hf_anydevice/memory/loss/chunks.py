"""Cross-entropy from hidden states, a few rows of logits at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, functional
from torch.utils.checkpoint import checkpoint

from ..._modes import is_ordinary
from ...backends import Backend
from ...ops.autocast import autocast_is_on

Step = Callable[[Tensor], Tensor]

# With fewer rows, a product spends its time in reading the head's weight.
_ENOUGH_ROWS = 128
_ENOUGH_LOGITS = 2**24
# A loss keeps about four float32 copies of its logits, which then take a quarter of the device.
_BYTES_OF_DEVICE_PER_LOGIT = 64


def rows_at_a_time(width: int, device: torch.device, backend: Backend) -> int:
    rows = max(_ENOUGH_ROWS, _ENOUGH_LOGITS // width)
    total = backend.total_memory(device) if backend.owns(device) else None
    return max(1, min(rows, total // _BYTES_OF_DEVICE_PER_LOGIT // width)) if total else rows


@dataclasses.dataclass(frozen=True)
class Head:
    """A model's head, the settings that it was called under, and what the model then does to each logit."""

    module: Module
    dtype: torch.dtype
    rows: int
    autocast: Callable[[], contextlib.AbstractContextManager[Any]]
    has_grad: bool
    # Set once the loss has been returned. From then on the weights may change.
    ended: threading.Event
    steps: tuple[Step, ...] = ()

    @classmethod
    def as_now(cls, module: Module, sample: Tensor, rows: int, ended: threading.Event) -> Head:
        kind = sample.device.type
        autocast: Any = contextlib.nullcontext
        if autocast_is_on(sample.device):
            autocast = functools.partial(torch.autocast, kind, torch.get_autocast_dtype(kind))
        return cls(module, sample.dtype, rows, autocast, torch.is_grad_enabled(), ended)

    def then(self, step: Step) -> Head:
        return dataclasses.replace(self, steps=(*self.steps, step))

    def logits(self, hidden: Tensor) -> Tensor:
        with self.autocast(), torch.set_grad_enabled(self.has_grad):
            return self.finish(self.module.forward(hidden))

    def finish(self, logits: Tensor) -> Tensor:
        with self.autocast():
            return functools.reduce(lambda value, step: step(value), self.steps, logits)


def cross_entropy(head: Head, hidden: Tensor, labels: Tensor, reduction: str, **options: Any) -> Tensor:
    def losses(logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), labels, reduction="none", **options)

    def from_hidden(hidden: Tensor, labels: Tensor) -> Tensor:
        return losses(head.logits(hidden), labels)

    needs_grad = head.has_grad and torch.is_grad_enabled()
    # In float16 a gradient must wait for the loss scale, or it underflows.
    if needs_grad and reduction != "none" and head.dtype != torch.float16 and is_plain(head.module):
        total = _SummedLoss.apply(hidden, head.module.weight, head.module.bias, labels, head, losses)
    else:
        run = functools.partial(checkpoint, from_hidden, use_reentrant=False) if needs_grad else from_hidden
        each = torch.cat([run(*chunk) for chunk in _chunks(head, hidden, labels)])
        if reduction == "none":
            return each
        total = each.sum()
    count = (labels != options["ignore_index"]).sum()
    # With no label, the loss is divided by zero. torch's gradient is then zero, and not zero times infinity.
    total = torch.where(count > 0, total, total.detach())
    return total / count if reduction == "mean" else total


def is_plain(module: Module) -> bool:
    return type(module) is Linear and "forward" not in vars(module) and is_ordinary(module.weight)


def _chunks(head: Head, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(head.rows) for tensor in tensors), strict=True)


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are there, so that they are never computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, *how: Any) -> Tensor:
        head, losses = how
        to_weight, to_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if is_needed else None
            for tensor, is_needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        to_hidden, sums = torch.empty_like(hidden), []
        weight, bias = weight.to(head.dtype), None if bias is None else bias.to(head.dtype)
        for rows, its_labels, to_rows in _chunks(head, hidden.to(head.dtype), labels, to_hidden):
            logits = functional.linear(rows, weight, bias).requires_grad_()
            # A saved-tensor hook, such as offloading's, would carry these away only to fetch them back.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                loss = losses(head.finish(logits), its_labels).sum()
            (to_logits,) = torch.autograd.grad(loss, logits)
            sums.append(loss.detach())
            to_rows.copy_(to_logits @ weight)
            if to_weight is not None:
                to_weight.addmm_(to_logits.T.float(), rows.float())
            if to_bias is not None:
                to_bias += to_logits.sum(0, dtype=torch.float32)
            del logits, loss, to_logits
        ctx.gradients = to_hidden, to_weight, to_bias
        return torch.stack(sums).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # The head's gradient is large, so it is scaled in place unless the graph is kept for another pass.
        is_kept = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)()
        gradients = ctx.gradients if is_kept else vars(ctx).pop("gradients")
        times = Tensor.mul if is_kept else Tensor.mul_
        return *(None if one is None else times(one, scale) for one in gradients), None, None, None
