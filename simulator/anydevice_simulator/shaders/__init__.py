"""What lies beneath `torch.mps.compile_shader`: Metal source, compiled as C++ and run on the host.

Arguments are bound as in torch/csrc/mps/Module.cpp and ATen/native/mps/OperationUtils.mm.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
import os
import struct
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..native import assign, ops
from ..settings import Settings
from . import compiler
from .translation import MOST_BUFFERS

_MOST_THREADS = 1024
_MOST_INLINE_BYTES = 4096
_CASTS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    **{name: getattr(torch, name) for name in ("int32", "int16", "int8", "uint8")},
}


@dataclasses.dataclass
class Running:
    """How launches are run."""

    is_reversed: bool = False
    is_sanitized: bool = False
    # If it is not 0, a launch stops after this many threadgroups, so that a test can afford a huge one.
    most_groups: int = 0


running = Running()
# The "launches" so far, and the "bytes" of the distinct tensors that each was given.
totals: Counter[str] = Counter()


def install(settings: Settings) -> None:
    running.is_reversed, running.is_sanitized = settings.reverse_threads, settings.sanitize
    assign(torch._C, _mps_compileShader=Library)


class _Buffer(NamedTuple):
    """A kernel can reach all of a tensor's storage, as it can all of a Metal buffer."""

    address: int
    size: int
    offset: int
    owner: object


class Library:
    def __init__(self, source: str) -> None:
        if not source.isascii():
            raise RuntimeError("torch hands Metal its source as ASCII, and this source has other characters")
        ops.use()
        self._source = source
        self._run = ctypes.PyDLL(str(compiler.library(source))).run_kernel  # the GIL guards the fibres
        self._run.restype = ctypes.c_char_p
        kernels = compiler.kernels(source)
        self._kernels = {name: (number, buffers) for number, (name, buffers) in enumerate(kernels)}

    def __dir__(self) -> list[str]:
        return list(self._kernels)

    def __getattr__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise RuntimeError(f"Failed to create function state object for: {name}")
        return Kernel(self, *self._kernels[name])


class Kernel:
    max_threads_per_threadgroup = _MOST_THREADS
    thread_execution_width = 32

    def __init__(self, library: Library, number: int, buffers: int) -> None:
        self._library, self._number, self._buffers = library, number, buffers

    def __call__(
        self,
        *arguments: Any,
        threads: int | Sequence[int] | None = None,
        group_size: int | Sequence[int] | None = None,
        arg_casts: str | Mapping[int, str] | None = None,
    ) -> None:
        # On a Mac a launch passes no mode of torch's.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            tensors = [one for one in arguments if isinstance(one, Tensor)]
            launch = _launch(tensors[0].numel() if threads is None and tensors else threads, group_size)
            if not self._buffers <= len(arguments) <= MOST_BUFFERS:
                raise RuntimeError(
                    f"the kernel takes {self._buffers} buffers, and {len(arguments)} are bound"
                )
            casts = arg_casts if isinstance(arg_casts, Mapping) else dict.fromkeys(range(31), arg_casts)
            buffers = [_bind(one, casts.get(index)) for index, one in enumerate(arguments)]
            ops.on_card(_nothing(), 0)  # counts as a launch of the device
            totals.update(launches=1, bytes=sum({one.data_ptr(): one.nbytes for one in tensors}.values()))
        if error := (self._run_sanitized if running.is_sanitized else self._run)(launch, buffers):
            raise RuntimeError(f"the Metal kernel failed: {error.decode(errors='replace')[:4000]}")

    def _run(self, launch: bytes, buffers: list[_Buffer]) -> bytes | None:
        addresses = (ctypes.c_void_p * len(buffers))(*(one.address + one.offset for one in buffers))
        return self._library._run(self._number, addresses, launch)

    def _run_sanitized(self, launch: bytes, buffers: list[_Buffer]) -> bytes | None:
        sizes = {one.address: one.size for one in buffers}
        request = [launch, struct.pack("3Q", self._number, len(sizes), len(buffers))]
        for address, size in sizes.items():
            request += [struct.pack("Q", size), ctypes.string_at(address, size)]
        request += [struct.pack("2Q", list(sizes).index(one.address), one.offset) for one in buffers]
        finished = subprocess.run(
            [compiler.sanitized_program(self._library._source)],
            input=b"".join(request),
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0:handle_sigill=1:redzone=256"},
            capture_output=True,
            check=False,
        )
        if finished.returncode:
            return finished.stderr or f"it ended with status {finished.returncode}".encode()
        start = 0
        for address, size in sizes.items():
            ctypes.memmove(address, finished.stdout[start : start + size], size)
            start += size
        return None


@functools.cache
def _nothing() -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def _sides(given: int | Sequence[int]) -> list[int]:
    sides = [given] if isinstance(given, int) else list(given)
    if not 0 < len(sides) < 4 or not all(isinstance(side, int) and 0 < side < 2**32 for side in sides):
        raise RuntimeError(f"a launch takes one to three sizes from 1 to 2^32 - 1, and not {given}")
    return sides


def _launch(threads: int | Sequence[int] | None, group_size: int | Sequence[int] | None) -> bytes:
    """`Launch` of threads.h."""
    if threads is None:
        raise RuntimeError("Number of threads is undefined or has wrong dimension")
    grid = _sides(threads)
    group = [_MOST_THREADS, 1, 1][: len(grid)] if group_size is None else _sides(group_size)
    if len(group) != len(grid):
        raise RuntimeError("threads and group_size must have the same number of dimensions")
    if math.prod(group) > _MOST_THREADS:
        raise ValueError(f"Threadgroup size exceeds {_MOST_THREADS} limit")
    ones = [1] * (3 - len(grid))
    return struct.pack("8I", *grid, *ones, *group, *ones, running.is_reversed, running.most_groups)


def _bind(argument: Any, cast: str | None) -> _Buffer:
    """A tensor's strides are ignored. Python's numbers arrive as int64 and float32."""
    if isinstance(argument, Tensor):
        if argument.device.type != "mps":
            if argument.dim():
                raise RuntimeError("Passed CPU tensor to MPS op")
            argument = (argument.float() if argument.dtype == torch.float64 else argument).clone()
    else:
        numbers = argument if isinstance(argument, (list, tuple)) else [argument]
        if not numbers:
            raise RuntimeError("Empty list/tuple can not be an argument to metal kernel")
        is_whole = isinstance(numbers[0], int)
        if not all(isinstance(number, int if is_whole else (int, float)) for number in numbers):
            raise RuntimeError("Unsupported argument type")
        if cast and cast not in _CASTS:
            raise RuntimeError(f"Unsupported cast instruction {cast}")
        argument = torch.tensor(numbers, dtype=torch.int64 if is_whole else torch.float32, device="cpu")
        argument = argument.to(_CASTS[cast]) if cast else argument
        if argument.nbytes > _MOST_INLINE_BYTES:
            raise RuntimeError(f"Metal takes at most {_MOST_INLINE_BYTES} bytes that are not in a tensor")
    storage = argument.untyped_storage()
    return _Buffer(
        storage.data_ptr(), storage.nbytes(), argument.storage_offset() * argument.itemsize, argument
    )
