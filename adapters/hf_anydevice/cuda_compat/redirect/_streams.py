"""Streams and events: the device's own, or imitations over one queue where it has none like CUDA's."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from ._devices import Devices, accepting_cuda


def redirects(devices: Devices) -> dict[str, Any]:
    module = devices.backend.module
    common = {"is_current_stream_capturing": lambda: False}
    if not devices.have_streams:
        return {**common, **_for_one_queue(devices)}
    return {
        **common,
        "Event": module.Event,
        "Stream": accepting_cuda(module.Stream, devices),
        "StreamContext": module.stream,
        "current_stream": lambda device=None: module.current_stream(devices.card(device)),
        "default_stream": lambda device=None: module.default_stream(devices.card(device)),
        "set_stream": module.set_stream,
        "stream": module.stream,
    }


def _for_one_queue(devices: Devices) -> dict[str, Any]:
    """Work runs in the order in which it was given, so no stream ever needs to wait for another."""
    drain = devices.backend.module.synchronize

    class Event:
        def __init__(self, enable_timing: bool = False, *flags: bool, **named_flags: bool) -> None:
            self._is_timed = enable_timing
            self._reached_at: float | None = None

        def record(self, stream: Any = None) -> None:
            if self._is_timed:
                drain()
                self._reached_at = time.perf_counter()

        def wait(self, stream: Any = None) -> None:
            pass

        def synchronize(self) -> None:
            drain()

        def query(self) -> bool:
            drain()
            return True

        def elapsed_time(self, end_event: Event) -> float:
            if self._reached_at is None or end_event._reached_at is None:
                raise RuntimeError("Both events must be made with enable_timing=True, and recorded.")
            return 1000 * (end_event._reached_at - self._reached_at)

    class Stream:
        def __init__(self, device: Any = None, priority: int = 0) -> None:
            self.device_index = devices.card(device)
            self.device = devices[self.device_index]
            self.priority = priority

        synchronize, query = Event.synchronize, Event.query

        def wait_stream(self, stream: Stream) -> None:
            pass

        def wait_event(self, event: Event) -> None:
            pass

        def record_event(self, event: Event | None = None) -> Event:
            event = event or Event()
            event.record(self)
            return event

        def __enter__(self) -> Stream:
            entered.append(self)
            return self

        def __exit__(self, *error: object) -> None:
            entered.pop()

    defaults: dict[int, Stream] = {}
    # The first is what `set_stream` chose outside any `with`.
    entered: list[Stream | None] = [None]

    def default_stream(device: Any = None) -> Stream:
        card = devices.card(device)
        return defaults.setdefault(card, Stream(card))

    def set_stream(stream: Stream | None) -> None:
        entered[-1] = stream or entered[-1]

    def stream(stream: Stream | None) -> Any:
        return stream or contextlib.nullcontext()

    return {
        "Event": Event,
        "Stream": Stream,
        "StreamContext": stream,
        "current_stream": lambda device=None: entered[-1] or default_stream(device),
        "default_stream": default_stream,
        "set_stream": set_stream,
        "stream": stream,
    }
