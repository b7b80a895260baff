"""The allocator's figures."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from anydevice_simulator import cards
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


def _flat_stats(index: int) -> dict[str, int]:
    def flatten(prefix: str, part: Any) -> dict[str, int]:
        if not isinstance(part, dict):
            return {prefix[1:]: part}
        return {key: size for name in part for key, size in flatten(f"{prefix}.{name}", part[name]).items()}

    return flatten("", cards.memory_stats(index))


def _figure(name: str, count: str) -> Callable[..., int]:
    return _per_card(lambda index: cards.memory_stats(index)[name]["all"][count])


empty_cache = cards.empty_caches
mem_get_info = _per_card(cards.free_and_total)
memory_stats = _per_card(_flat_stats)
memory_allocated = _figure("allocated_bytes", "current")
memory_reserved = _figure("reserved_bytes", "current")
max_memory_allocated = _figure("allocated_bytes", "peak")
max_memory_reserved = _figure("reserved_bytes", "peak")
reset_peak_memory_stats = reset_max_memory_allocated = _per_card(cards.reset_peaks)
reset_accumulated_memory_stats = _per_card(cards.reset_totals)


def set_per_process_memory_fraction(fraction: float, device: Card = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    ops.set_memory_fraction(fraction, index_of(device))
