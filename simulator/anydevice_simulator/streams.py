"""Streams and events shaped like `torch.cuda`'s. All work is done by the time it is queued."""

from __future__ import annotations

import importlib
import time
from typing import Any

import torch

from . import cards
from .native import ops


def _device_type() -> str:
    return torch.Stream(**cards.stream(-1)).device.type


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


if torch.__version__ < "2.6":  # its compiler asks for these base classes
    _bases = importlib.import_module("torch._streambase")
    _bases._EventBase.register(Event)
    _bases._StreamBase.register(Stream)
