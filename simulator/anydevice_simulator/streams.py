"""Streams and events shaped like `torch.cuda`'s. All work is done by the time it is queued."""

from __future__ import annotations

import time
from typing import Any

import torch

from .native import ops


def _device_type() -> str:
    return torch._C._accelerator_getAccelerator().type


class Event(torch.Event):
    _recorded_at: float | None = None

    def __new__(cls, enable_timing: bool = False, *flags: bool, **named_flags: bool) -> Event:
        return super().__new__(cls, _device_type(), enable_timing=enable_timing)

    def record(self, stream: Any = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        ops.synchronize()

    def elapsed_time(self, end_event: Any) -> float:
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._recorded_at - self._recorded_at)


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Stream:
        if identity:
            return super().__new__(cls, **identity)
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        card = _device_type() if index is None else f"{_device_type()}:{index}"
        return super().__new__(cls, torch.device(card), priority=priority)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        pass


def identity(index: int, default: bool = False) -> dict[str, int]:
    """What names a card's current stream, or its default one."""
    stream = torch._C._accelerator_getStream(index)
    number = 0 if default else stream.stream_id
    return {"stream_id": number, "device_index": stream.device_index, "device_type": stream.device_type}
