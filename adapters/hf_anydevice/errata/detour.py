"""Runs one call by its way round, in whichever form the call came."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import schemas
from .row import Mend

# Autograd has noted the call already, and counts the writes to its arguments.
_BOOKKEEPING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


class _Thread(threading.local):
    # A way round may call its own operator, and then reaches the kernel.
    under_way: tuple[Mend, ...] = ()


thread = _Thread()


def run(mend: Mend, compute: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
    outer, thread.under_way = thread.under_way, (*thread.under_way, mend)
    try:
        if mend.above_autograd:
            with torch._C._DisableAutocast():
                return compute(*arguments, **options)
        with (
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowAutograd(),
            torch._C._ExcludeDispatchKeyGuard(_BOOKKEEPING),
        ):
            return compute(*arguments, **options)
    finally:
        thread.under_way = outer


def as_form(form: Any, compute: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Serves an in-place or `out=` form: `compute` gives new tensors, and they are copied to their places."""
    outputs = [options.pop(name) for name in schemas.outputs(form)]
    targets = outputs or [arguments[0]]
    pairs = list(zip(targets, schemas.tensors_in(compute(*arguments, **options)), strict=True))
    if not all(_can_take(target, result, may_resize=bool(outputs)) for target, result in pairs):
        return NotImplemented  # the kernel has the right words for it
    for target, result in pairs:
        (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _can_take(target: Tensor, result: Tensor, may_resize: bool) -> bool:
    return torch.can_cast(result.dtype, target.dtype) and (may_resize or target.shape == result.shape)
