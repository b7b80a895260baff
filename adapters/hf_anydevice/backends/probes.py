"""Finds out what a device can do by trying it. A function that is given a device starts its driver."""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

import torch

from .._modes import unobserved

# For a plug-in that takes any index.
_MOST_CARDS = 16
# What torch raises, or a C++ exception becomes, when a plug-in lacks something.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError)
_Answer = TypeVar("_Answer")


def has_kernel(operator: str, device_type: str | None = None) -> bool:
    """The device is the plug-in, unless one is named."""
    key = torch._C._dispatch_key_for_device(device_type) if device_type else "PrivateUse1"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key)


def has_fallback() -> bool:
    return torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.PrivateUse1)


def has_autocast() -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "AutocastPrivateUse1")


@functools.cache
def allocates(device_type: str, card: int) -> bool:
    return _answer(lambda: torch.empty(1, device=torch.device(device_type, card))) is not None


def count_cards(device_type: str) -> int:
    return next((card for card in range(_MOST_CARDS) if not allocates(device_type, card)), _MOST_CARDS)


@functools.cache
def pins_memory() -> bool:
    return _answer(lambda: torch.empty(1, device="cpu").pin_memory().is_pinned()) is True


@functools.cache
def float64(device: torch.device) -> Literal["true", "rounded", "refused"]:
    """Storing it is not enough: a plug-in may add in float64, and take a cosine in float32."""

    def work_on(place: torch.device | str) -> float:
        third = torch.tensor([1 / 3], dtype=torch.float64, device="cpu").to(place)
        return (third * third + third).sqrt().exp().cos().item()

    if (result := _answer(lambda: work_on(device))) is None:
        return "refused"
    return "true" if abs(result - work_on("cpu")) < 1e-12 else "rounded"


@functools.cache
def holds_float64(device: torch.device) -> bool:
    """pytorch_ocl turns it into float32 as it arrives, on a card that lacks it."""
    arrived = _answer(lambda: torch.zeros(1, dtype=torch.float64, device="cpu").to(device).dtype)
    return arrived == torch.float64


@functools.cache
def multiplies(device: torch.device, dtype: torch.dtype) -> bool:
    def square() -> bool:
        ones = torch.ones(2, 2, dtype=dtype, device=device)
        return (ones @ ones).tolist() == [[2, 2], [2, 2]]

    return bool(_answer(square))


@functools.cache
def compiles(device: torch.device) -> bool:
    """Whether `torch.compile` can make a kernel for the device."""
    try:
        with unobserved():
            torch.compile(lambda values: values.sin() + 1)(torch.zeros(2, dtype=torch.float32, device=device))
    except Exception:  # each missing compiler, header or backend fails in its own way
        return False
    return True


@functools.cache
def runs_triton(device_type: str) -> bool:
    """Whether Triton is installed, and its runtime finds this kind of device."""
    try:
        target = importlib.import_module("triton.runtime").driver.active.get_current_target().backend
    except Exception:  # each vendor's build fails in its own way where it finds no device
        return False
    return device_type == {"hip": "cuda"}.get(target, target)


def autocast_dtypes(device: torch.device) -> list[torch.dtype]:
    halves = (torch.float16, torch.bfloat16) if has_autocast() else ()
    return [dtype for dtype in halves if multiplies(device, dtype)]


@functools.cache
def scales_loss(device: torch.device) -> bool:
    def unscale_and_update() -> torch.Tensor:
        gradient, overflowed, scale = (torch.ones(1, dtype=torch.float32, device=device) for _ in range(3))
        steps = torch.zeros(1, dtype=torch.int32, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], overflowed, scale)
        return torch._amp_update_scale_(scale, steps, overflowed, 2.0, 0.5, 1)

    return _answer(unscale_and_update) is not None


@contextlib.contextmanager
def silently() -> Iterator[None]:
    """No warning shows, and one that torch gives only once is still due to the user."""
    warned_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_warn_always(warned_always)


def _answer(attempt: Callable[[], _Answer]) -> _Answer | None:
    """None if it fails."""
    try:
        with silently(), unobserved():
            return attempt()
    except _REFUSALS:
        return None
