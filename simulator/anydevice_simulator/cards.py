"""Selecting cards and streams, and reading their memory: what lies beneath `torch.cuda` and `torch.mlu`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .native import ops

_COUNTS = ("current", "peak", "allocated", "freed")


def _binding(operator: Callable[..., Any]) -> Callable[..., Any]:
    """A runtime's own binding is no operator, so no mode or tracer may see this one."""

    def call(*arguments: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return operator(*arguments)

    return call


count = _binding(ops.card_count)
current = _binding(ops.current_card)
select = _binding(ops.select_card)  # gives the card that was current
free_and_total = _binding(ops.free_and_total)
empty_caches = _binding(ops.empty_caches)
reset_peaks = _binding(ops.reset_peaks)
reset_totals = _binding(ops.reset_totals)
_current_stream = _binding(ops.current_stream)
_select_stream = _binding(ops.select_stream)
_memory_figures = _binding(ops.memory_figures)


def stream(index: int, default: bool = False) -> dict[str, int]:
    """What names a card's current stream, or its default one."""
    number, card, device_type = _current_stream(index)
    return {"stream_id": 0 if default else number, "device_index": card, "device_type": device_type}


def select_stream(stream_id: int, device_index: int, device_type: int | None = None) -> None:
    select(device_index)
    _select_stream(stream_id, device_index)


def memory_stats(index: int) -> dict[str, Any]:
    """Nested, as `torch.cuda.memory_stats_as_nested_dict` gives them."""
    *numbers, refusals = _memory_figures(index)
    blocks, allocated, requested, reserved = (numbers[start : start + 4] for start in (0, 4, 8, 12))
    unused = dict.fromkeys(_COUNTS, 0)
    figures = {
        "allocation": blocks,
        "active": blocks,
        "allocated_bytes": allocated,
        "active_bytes": allocated,
        "requested_bytes": requested,
        "reserved_bytes": reserved,
        **{name: [0] * 4 for name in ("segment", "inactive_split", "inactive_split_bytes")},
    }
    return {
        **{
            name: {"all": dict(zip(_COUNTS, figure, strict=True)), "small_pool": unused, "large_pool": unused}
            for name, figure in figures.items()
        },
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), unused),
        **dict.fromkeys(("num_alloc_retries", "num_device_alloc", "num_device_free"), 0),
        "num_sync_all_streams": 0,
        "num_ooms": refusals,
        "max_split_size": -1,
    }
