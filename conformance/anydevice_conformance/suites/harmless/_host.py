"""Counts a program's Python calls, and reads its peak of device memory."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from ._meter import Costs

_FLUSHES = ("empty_cache", "clear_graph_cache")
# On hardware, what the simulator does in Python is compiled code. And a module is imported only once.
# torch formats the stack when it is seeded, and the two sides' stacks differ in depth.
_NOT_COUNTED = ("anydevice_simulator", "<frozen importlib", traceback.__file__)


class HostMeter:
    """It is no dispatch mode, so the fixes do under it what they do in a user's program."""

    def __init__(self, device: torch.device, costs: Costs) -> None:
        self._device, self._costs = device, costs
        self._runtime_folders: set[Path] = set()
        # The outermost running frame that is left out, with all that it calls.
        self._left_out: FrameType | None = None
        self._is_paused = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        runtimes = (torch.get_device_module(self._device.type), getattr(torch, "accelerator", None))
        self._runtime_folders = {
            Path(inspect.getfile(one)).parent for one in runtimes if inspect.ismodule(one)
        }
        # autograd's thread frees a backward pass's tensors late, but always before it starts the next.
        torch.ones(1, device=self._device, requires_grad=True).clone().backward()
        # A profile function sees one thread, so the backward pass must run on this one.
        with _without_garbage_collection(), self._peak(), torch.autograd.set_multithreading_enabled(False):
            previous = sys.getprofile()
            sys.setprofile(self._count)
            try:
                yield
            finally:
                sys.setprofile(previous)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For building or loading a model, whose many calls would hide those of its steps."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _count(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and frame is self._left_out:
            self._left_out = None
        if event != "call":
            return
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        # Emptying the cache and waiting for the device are no operators, so only this meter sees them.
        if name in _FLUSHES and Path(file).parent in self._runtime_folders:
            self._costs.cache_flushes += 1
        elif name == "synchronize" and Path(file).parent in self._runtime_folders:
            self._costs.syncs[name] += 1
        if self._is_paused or self._left_out:
            return
        if any(part in file for part in _NOT_COUNTED):
            self._left_out = frame
        else:
            self._costs.python_calls[f"{frame.f_globals.get('__name__')}.{name}"] += 1

    @contextlib.contextmanager
    def _peak(self) -> Iterator[None]:
        allocator = _allocator_with_a_peak(self._device)
        before = allocator.max_memory_allocated() if allocator else 0
        yield
        if allocator:
            self._costs.peak_bytes = allocator.max_memory_allocated() - before


def _allocator_with_a_peak(device: torch.device) -> Any:
    """The module that reports the peak, which is reset. None where the runtime keeps no such figure."""
    modules: list[Any] = [torch.get_device_module(device.type), getattr(torch, "accelerator", None)]
    for module in modules if device.type != "cpu" else ():
        with contextlib.suppress(AttributeError, RuntimeError):
            module.reset_peak_memory_stats()
            return module
    return None


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The moment of a collection would decide the peak."""
    gc.collect()
    gc.freeze()  # so that the next collection need not walk the libraries again
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
