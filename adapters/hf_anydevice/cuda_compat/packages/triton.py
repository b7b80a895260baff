"""Enough of Triton to define kernels. Launching one is an error that names it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from . import refuse


class Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.fn = function

    def __getitem__(self, grid: Any) -> Kernel:
        return self

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        refuse(f"The Triton kernel {self.fn.__name__} (in {self.fn.__module__.rpartition('.')[2]}.py)")

    run = warmup = __call__


class constexpr:
    """An annotation, and a way to mark a constant for a kernel."""

    def __new__(cls, value: Any) -> Any:
        return value


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    return Kernel if fn is None else Kernel(fn)


def tuned(*arguments: Any, **options: Any) -> Callable[[Any], Any]:
    return lambda kernel: kernel


class Config:
    def __init__(
        self, kwargs: dict[str, Any], num_warps: int = 4, num_stages: int = 3, **options: Any
    ) -> None:
        vars(self).update(options, kwargs=kwargs, num_warps=num_warps, num_stages=num_stages)


CONTENTS: dict[str, dict[str, object]] = {
    "triton": {
        "__version__": "3.1.0",
        "Config": Config,
        "autotune": tuned,
        "cdiv": lambda count, size: (count + size - 1) // size,
        "heuristics": tuned,
        "jit": jit,
        "next_power_of_2": lambda number: number and 1 << (number - 1).bit_length(),
    },
    "triton.language": {"constexpr": constexpr},
}
