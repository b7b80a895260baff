"""Tries something on the device so that the user's program notices nothing but the wait."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import torch

from ...backends import Backend
from ...backends.probes import silently

_Result = TypeVar("_Result")


def in_own_thread(work: Callable[[], _Result]) -> _Result:
    """torch keeps modes, autocast, hooks, tracers and profilers for each thread."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=run, name="hf-anydevice probes", daemon=False)
    worker.start()
    # Ctrl-C within `join` would mark the thread as ended, and Python would exit in the middle of its work.
    outcome.exception()
    worker.join()
    return outcome.result()


@contextlib.contextmanager
def leaving_no_trace(backend: Backend, device: torch.device) -> Iterator[None]:
    with silently(), backend.selected(device.index or 0):
        peak = backend.peak_memory()
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # torch may refuse while it prepares a graph for replay
                backend.empty_cache()
            if peak is not None and (backend.peak_memory() or 0) > peak:
                # A peak cannot be set, only reset and reached again.
                backend.reset_peak_memory()
                rest = max(0, peak - (backend.allocated_memory() or 0))
                torch.empty(rest, dtype=torch.uint8, device=device)
