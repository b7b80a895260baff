"""The option `corrupt`: kernels that return wrong numbers, to test what should catch them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .errors import SimulatorError
from .faults import kernels
from .faults.call import Call
from .faults.effects import host
from .settings import Corruption, Settings


def install(settings: Settings) -> None:
    """Once the device has its kernels, which would otherwise replace these."""
    for corruption in settings.corrupt:
        forms = kernels.forms_of([corruption.operator], settings.dispatch_key)
        if not (operators := [form for form in forms if not form.is_view]):
            raise SimulatorError(
                f"corrupt names {corruption.operator!r}, for which the simulated {settings.profile} device "
                "has no kernel of its own. Name one such as mm, gelu_backward or addcmul_."
            )
        for operator in operators:
            kernels.wrap(operator, [functools.partial(_corrupt, corruption)], settings)


def _corrupt(corruption: Corruption, call: Call) -> None:
    tensors = [value for value in tree_leaves(call.given) if isinstance(value, Tensor)]
    if max((length for tensor in tensors for length in tensor.shape), default=1) <= corruption.above:
        return
    written = [tensor for name in call.written for tensor in tree_leaves(call.given[name])]
    if corruption.kind == "unwritten":
        befores = [(tensor, host(tensor).clone()) for tensor in written if not tensor.is_contiguous()]
        call.run()
        for tensor, before in befores:
            host(tensor).copy_(before)
        return
    results = tree_leaves(call.result)
    parts = [host(tensor) for tensor in written] or [part for part in results if part is not None]
    # Each result of a backward operator is a gradient. Those of others may be statistics or indices.
    for part in parts if "backward" in call.name else parts[:1]:
        _spoil(part, corruption.kind)


def _spoil(tensor: Any, kind: str) -> None:
    if not (isinstance(tensor, Tensor) and tensor.numel() and tensor.is_floating_point()):
        return
    last_row = torch.atleast_2d(tensor)[(-1,) * max(1, tensor.dim() - 1)]
    if kind == "nan":
        last_row[-1] = torch.nan
    elif kind == "row":
        last_row.add_(tensor.abs().mean())
    else:
        tensor.mul_(1.1)
