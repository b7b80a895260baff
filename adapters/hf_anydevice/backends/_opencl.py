"""Asks OpenCL what its devices are, since pytorch_ocl numbers them and says no more."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

_MOST_HANDLES = 64
# From the OpenCL headers.
_TYPE_CPU, _TYPE_ALL = 2, 0xFFFFFFFF
_DEVICE_TYPE, _GLOBAL_MEM_SIZE, _DEVICE_NAME = 0x1000, 0x101F, 0x102B


class Card(NamedTuple):
    name: str
    is_cpu: bool
    memory: int


@functools.cache
def cards() -> dict[int, Card]:
    """By the plug-in's numbers. Empty if the library that it is linked with cannot be reached through it."""
    extension = getattr(sys.modules.get("pytorch_ocl.pt_ocl"), "__file__", None)
    if extension is None or not hasattr(library := ctypes.CDLL(extension), "clGetPlatformIDs"):
        return {}
    devices = [
        device
        for platform in _handles(library.clGetPlatformIDs)
        for device in _handles(
            functools.partial(library.clGetDeviceIDs, platform, ctypes.c_uint64(_TYPE_ALL))
        )
    ]

    def ask(device: ctypes.c_void_p, what: int, answer: Any) -> Any:
        library.clGetDeviceInfo(
            device, what, ctypes.c_size_t(ctypes.sizeof(answer)), ctypes.byref(answer), None
        )
        return answer.value

    return {
        number: Card(
            ask(device, _DEVICE_NAME, ctypes.create_string_buffer(1024)).decode(errors="replace").strip(),
            bool(ask(device, _DEVICE_TYPE, ctypes.c_uint64()) & _TYPE_CPU),
            ask(device, _GLOBAL_MEM_SIZE, ctypes.c_uint64()),
        )
        for number, device in enumerate(devices)
    }


def _handles(list_them: Callable[..., int]) -> list[ctypes.c_void_p]:
    found, count = (ctypes.c_void_p * _MOST_HANDLES)(), ctypes.c_uint()
    has_failed = list_them(_MOST_HANDLES, found, ctypes.byref(count))
    return [] if has_failed else [ctypes.c_void_p(handle) for handle in found[: count.value]]
