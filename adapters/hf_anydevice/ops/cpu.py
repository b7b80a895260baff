"""Runs one operator on the CPU, for a device that has no kernel for it, or a wrong one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .._messages import warn_once
from ..backends import Backend
from . import schemas
from .kernels import FORMULAS

# Each is told the operator's name and the seconds that it took. The profiler listens here.
observers: list[Callable[[str, float], None]] = []


def operators_without_kernel(key: str) -> list[str]:
    """Asks the dispatcher, so the answer is right for whichever torch is installed."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    missing = set(registered("CPU")).difference(*map(registered, (key, *FORMULAS)))
    names = (name.removeprefix("aten::") for name in missing if name.startswith("aten::"))
    return [name for name in names if not schemas.returns_view(name)]


@contextlib.contextmanager
def noted(name: str, why: str) -> Iterator[None]:
    """Says nothing of a call that the CPU refuses too."""
    with _timed(name):
        yield
    warn_once(f"{name} {why}, so it runs on the CPU, which costs a copy each way.")


@contextlib.contextmanager
def _timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    for observer in observers:
        observer(name, time.perf_counter() - start)


def run_on_cpu(name: str, backend: Backend, /, *arguments: Any, **options: Any) -> Any:
    """Autograd lies above this, and reaches the backward operator, which falls back in the same way."""
    with noted(name.partition(".")[0], f"has no {backend.name} kernel"):
        return call_on_cpu(schemas.operator(name), backend, arguments, options)


def call_on_cpu(operator: Any, backend: Backend, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    device = options.get("device") or card_of((arguments, options), backend)
    copies: dict[int, Tensor] = {}

    def to_cpu(value: Any) -> Any:
        if isinstance(value, Tensor) and backend.owns(value.device):
            if id(value) not in copies:
                copies[id(value)] = value.cpu()
            return copies[id(value)]
        if isinstance(value, torch.Generator) and backend.owns(value.device):
            # Seeded from the user's generator, so that it still decides the draws and still advances.
            return torch.Generator().manual_seed(
                int(torch.randint(2**31, (), generator=value, device=device))
            )
        return torch.device("cpu") if isinstance(value, torch.device) and backend.owns(value) else value

    result = operator(*tree_map(to_cpu, arguments), **tree_map(to_cpu, options))
    given = schemas.by_name(operator, arguments, options)
    written = {}
    for tensor in schemas.tensors_in([given[name] for name in schemas.written(operator, given)]):
        copy = copies.get(id(tensor), tensor)
        if tensor.shape != copy.shape:
            tensor.resize_(copy.shape)
        written[id(copy)] = tensor.copy_(copy)

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return written[id(value)] if id(value) in written else value.to(device)

    return tree_map(to_device, result)


def card_of(arguments: Any, backend: Backend) -> torch.device:
    devices = (tensor.device for tensor in schemas.tensors_in(arguments))
    return next(filter(backend.owns, devices), torch.device(backend.device_type))


def on_cpu(operator: Any, backend: Backend, /, *arguments: Any, **options: Any) -> Any:
    """For a caller that has told the user why."""
    with _timed(operator.overloadpacket.__name__):
        return call_on_cpu(operator, backend, arguments, options)
