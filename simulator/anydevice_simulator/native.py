"""The compiled half of the simulator, and a way to add kernels written in Python."""

from __future__ import annotations

import atexit
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import build

build.load("device", "-O2")
ops = torch.ops.anydevice_simulator
atexit.register(ops.wait_for_autograd_threads)

_library = torch.library.Library("aten", "IMPL")
# By operator and dispatch key. Each takes the dispatch keys first.
_written: dict[tuple[str, str], Callable[..., Any]] = {}


def register(kernels: dict[str, Callable[..., Any]], *keys: str, with_keyset: bool = False) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            for name, kernel in kernels.items():
                _library.impl(name, kernel, key, with_keyset=with_keyset)
                # A real device's kernels are compiled in, so torch lets Python override them.
                torch.library._impls.discard(f"aten/{name}/{key}")
                _written[name, key] = kernel if with_keyset else functools.partial(_without_keys, kernel)


def _without_keys(kernel: Callable[..., Any], keys: Any, /, *arguments: Any, **options: Any) -> Any:
    return kernel(*arguments, **options)


def written_in_python(operator: Any, key: str) -> Callable[..., Any] | None:
    """The simulator's own kernel, if it has one in Python. It takes the dispatch keys first."""
    return _written.get((operator.name().removeprefix("aten::"), key))


def with_kernel_for(key: str, namespace: str = "aten") -> set[str]:
    prefix = f"{namespace}::"
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix(prefix) for name in registered if name.startswith(prefix)}


def assign(owner: object, **attributes: object) -> None:
    """Supply what a real build of torch would have had compiled in."""
    for name, value in attributes.items():
        setattr(owner, name, value)
