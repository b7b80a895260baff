"""The allocator's figures."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from anydevice_simulator.native import ops

from ._cards import Card, index_of

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]
T = TypeVar("T")


def _per_card(function: Callable[[int], T]) -> Callable[..., T]:
    return lambda device=None: function(index_of(device))


empty_cache = torch.accelerator.empty_cache
mem_get_info = _per_card(torch.accelerator.get_memory_info)
memory_stats = _per_card(torch.accelerator.memory_stats)
memory_allocated = _per_card(torch.accelerator.memory_allocated)
memory_reserved = _per_card(torch.accelerator.memory_reserved)
max_memory_allocated = _per_card(torch.accelerator.max_memory_allocated)
max_memory_reserved = _per_card(torch.accelerator.max_memory_reserved)
reset_peak_memory_stats = reset_max_memory_allocated = _per_card(torch.accelerator.reset_peak_memory_stats)
reset_accumulated_memory_stats = _per_card(torch.accelerator.reset_accumulated_memory_stats)


def set_per_process_memory_fraction(fraction: float, device: Card = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    ops.set_memory_fraction(fraction, index_of(device))
