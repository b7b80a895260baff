"""`torch.mlu`: close to `torch.cuda`, and lacking what the real one lacks."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Iterator

import torch

from anydevice_simulator import cards as _device
from anydevice_simulator import streams as _streams
from anydevice_simulator.native import ops as _ops

from .._settings import settings as _settings
from . import amp as amp
from ._cards import Card as _Card
from ._cards import device_count as device_count
from ._cards import index_of as _index_of
from .memory import *  # noqa: F403
from .random import *  # noqa: F403

Event, Stream = _streams.Event, _streams.Stream
OutOfMemoryError = torch.OutOfMemoryError
_initialized = False
_is_in_bad_fork = _ops.forked_after_start


def _lazy_init() -> None:
    global _initialized
    _ops.use()
    _initialized = True


init = _lazy_init


def is_initialized() -> bool:
    return _initialized and not _is_in_bad_fork()


def is_available() -> bool:
    fork_safe = os.environ.get(
        "PYTORCH_CNDEV_BASED_MLU_CHECK", os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK")
    )
    if fork_safe != "1":
        _ops.start_driver()
    return device_count() > 0


def current_device() -> int:
    return _index_of(None)


def set_device(device: _Card) -> None:
    if (index := _index_of(device)) >= 0:
        _device.select(index)


@contextlib.contextmanager
def device(device: _Card) -> Iterator[None]:
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(previous)


def device_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    return device(tensor.device if tensor.device.type == "mlu" else -1)


def get_device_properties(device: _Card) -> types.SimpleNamespace:
    if _index_of(device) not in range(device_count()):
        raise AssertionError("Invalid device id")
    major, minor = _settings.capability
    name = f"MLU{major}00 series (simulated)"
    return types.SimpleNamespace(name=name, major=major, minor=minor, total_memory=_settings.memory)


def get_device_name(device: _Card = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: _Card = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def is_bf16_supported() -> bool:
    return get_device_capability()[0] >= 5


def is_fp8_supported() -> bool:
    return get_device_capability()[0] >= 6


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: _Card = None) -> None:
    _index_of(device)
    _ops.synchronize()


def current_stream(device: _Card = None) -> _streams.Stream:
    return Stream(**_device.stream(_index_of(device)))


def default_stream(device: _Card = None) -> _streams.Stream:
    return Stream(**_device.stream(_index_of(device), default=True))


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        _device.select_stream(stream.stream_id, stream.device_index)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    # The one on the stream's own card is put back first, so that the current card is selected last.
    previous = [] if stream is None else [current_stream(stream.device), current_stream()]
    set_stream(stream)
    try:
        yield
    finally:
        for earlier in previous:
            set_stream(earlier)


def is_current_stream_capturing() -> bool:
    return False
