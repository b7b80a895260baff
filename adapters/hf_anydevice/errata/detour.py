"""Runs one call by its way round, in whichever form the call came."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..ops import schemas
from .row import Mend

_KEYS = torch._C.DispatchKey
# Autograd has noted the call already, and counts the writes to its arguments.
_BOOKKEEPING = torch._C.DispatchKeySet(_KEYS.ADInplaceOrView)


class _Thread(threading.local):
    # A way round may call its own operator, and then reaches the kernel.
    under_way: tuple[Mend, ...] = ()


thread = _Thread()


def run(mend: Mend, compute: Callable[..., Any], form: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """`compute` is for the overload that the table names. `form` is None if the call came by that one."""
    with _under_way(mend):
        if form is None:
            return compute(*arguments, **options)
        names = schemas.outputs(form)
        results = compute(*arguments, **{name: options[name] for name in options if name not in names})
        targets = [options[name] for name in names] or [arguments[0]]
        pairs = list(zip(targets, schemas.tensors_in(results), strict=True))
        if not all(_can_take(target, result, may_resize=bool(names)) for target, result in pairs):
            return NotImplemented  # the kernel has the right words for it
        for target, result in pairs:
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        return targets[0] if len(targets) == 1 else tuple(targets)


@contextlib.contextmanager
def _under_way(mend: Mend) -> Iterator[None]:
    outer, thread.under_way = thread.under_way, (*thread.under_way, mend)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch._C._DisableAutocast())
            if not mend.above_autograd:
                stack.enter_context(torch._C.DisableTorchFunction())
                stack.enter_context(torch._C._AutoDispatchBelowAutograd())
                stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_BOOKKEEPING))
            yield
    finally:
        thread.under_way = outer


def _can_take(target: Tensor, result: Tensor, may_resize: bool) -> bool:
    return torch.can_cast(result.dtype, target.dtype) and (may_resize or target.shape == result.shape)
