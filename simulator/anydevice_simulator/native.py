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
# A real device's kernels are compiled in. Under a dispatch mode, torch confuses two Python kernels of one
# key, so ours stand under keys that no tensor has, and a compiled kernel hands them the device's calls.
_SPARE_KEYS = {
    f"{level}{device}": spare
    for level, spare in (("", "TESTING_ONLY_GenericWrapper"), ("Autograd", "TESTING_ONLY_GenericMode"))
    for device in ("MPS", "CUDA", "PrivateUse1")
}
# By operator and dispatch key. Each takes the dispatch keys first.
_written: dict[tuple[str, str], Callable[..., Any]] = {}


def register(kernels: dict[str, Callable[..., Any]], *keys: str, with_keyset: bool = False) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            for name, kernel in kernels.items():
                place = _SPARE_KEYS.get(key, key)
                _library.impl(name, kernel, place, with_keyset=with_keyset)
                torch.library._impls.discard(f"aten/{name}/{place}")
                if place != key:
                    ops.forward_to(f"aten::{name}", key, place)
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
