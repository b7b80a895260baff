"""Finds out by trying what a plug-in does not say. Those that are given a device start its driver."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable

import torch

# For a plug-in that takes any index.
_MOST_CARDS = 16
# What torch raises, or a C++ exception becomes, when a plug-in lacks something.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


def has_kernel(operator: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "PrivateUse1")


def has_fallback() -> bool:
    return torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.PrivateUse1)


def has_autocast() -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "AutocastPrivateUse1")


@functools.cache
def allocates(device_type: str, card: int) -> bool:
    return _works(lambda: torch.empty(1, device=torch.device(device_type, card)))


def count_cards(device_type: str) -> int:
    return next((card for card in range(_MOST_CARDS) if not allocates(device_type, card)), _MOST_CARDS)


@functools.cache
def pins_memory() -> bool:
    return _works(lambda: torch.empty(1, device="cpu").pin_memory())


@functools.cache
def autocast_dtypes(device: torch.device) -> list[torch.dtype]:
    def multiply(dtype: torch.dtype) -> None:
        ones = torch.ones(2, 2, dtype=dtype, device=device)
        torch.testing.assert_close((ones @ ones).cpu(), 2 * ones.cpu())

    halves = (torch.float16, torch.bfloat16) if has_autocast() else ()
    return [dtype for dtype in halves if _works(functools.partial(multiply, dtype))]


@functools.cache
def scales_loss(device: torch.device) -> bool:
    def unscale_and_update() -> None:
        gradient, overflowed, scale = (torch.ones(1, dtype=torch.float32, device=device) for _ in range(3))
        steps = torch.zeros(1, dtype=torch.int32, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], overflowed, scale)
        torch._amp_update_scale_(scale, steps, overflowed, 2.0, 0.5, 1)

    return _works(unscale_and_update)


def _works(attempt: Callable[[], object]) -> bool:
    """Keeps quiet. A warning that torch gives only once is still due to the user afterwards."""
    warned_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            attempt()
    except _REFUSALS:
        return False
    finally:
        torch.set_warn_always(warned_always)
    return True
