"""The compiled half of the simulator, and a way to add kernels written in Python."""

from __future__ import annotations

import atexit
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import build

build.load("device", "-O2")
ops = torch.ops.anydevice_simulator
atexit.register(ops.wait_for_autograd_threads)

_library = torch.library.Library("aten", "IMPL")


def register(kernels: dict[str, Callable[..., Any]], *keys: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            for name, kernel in kernels.items():
                _library.impl(name, kernel, key)


def replace(operator: Any, kernel: Callable[..., Any], key: str) -> None:
    """Also where a profile has registered a kernel, which torch would refuse."""
    name = operator.name().removeprefix("aten::")
    torch.library._impls.discard(f"aten/{name}/{key}")
    register({name: kernel}, key)


def with_kernel_for(key: str, namespace: str = "aten") -> set[str]:
    prefix = f"{namespace}::"
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix(prefix) for name in registered if name.startswith(prefix)}


def assign(owner: object, **attributes: object) -> None:
    """Supply what a real build of torch would have had compiled in."""
    for name, value in attributes.items():
        setattr(owner, name, value)
