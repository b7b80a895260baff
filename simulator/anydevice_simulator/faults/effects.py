"""What faulty kernels do to memory, and to the process."""

from __future__ import annotations

import os
import resource
import sys
from typing import NoReturn

import torch
from torch import Tensor

from ..native import ops

HALF = (torch.float16, torch.bfloat16)
PAGE_FAULT = "Memory access fault by GPU node-1. Reason: Page not present or supervisor privilege."
# Apart from the user's generators, so that a fault changes no random number.
noise = torch.Generator("cpu").manual_seed(0)


def host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same memory."""
    return ops.on_host(tensor)


def beside(tensor: Tensor, values: Tensor) -> Tensor:
    """The CPU tensor `values`, on the card that holds `tensor`."""
    return ops.on_card(values, tensor.device.index)


def scramble(*parts: Tensor | None) -> None:
    """Gives CPU tensors the look of memory that nothing wrote: other values each time."""
    for part in parts:
        if part is None:
            continue
        if part.is_floating_point() or part.is_complex():
            part.normal_(0, 3, generator=noise)
        else:
            part.random_(0, 2 if part.dtype == torch.bool else 100, generator=noise)


def from_start(tensor: Tensor) -> Tensor:
    """What a kernel sees that forgets the storage offset."""
    return tensor.as_strided(tensor.shape, tensor.stride(), 0)


def as_if_contiguous(tensor: Tensor) -> Tensor:
    """What a kernel sees that forgets the strides. Past the storage's end it finds stale memory."""
    length = tensor.untyped_storage().nbytes() // tensor.itemsize - int(tensor.storage_offset())
    seen = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    seen[:length] = host(tensor).as_strided([min(length, len(seen))], [1])
    scramble(seen[length:])
    return beside(tensor, seen.view(tensor.shape))


def as_if_packed_by_pixel(images: Tensor) -> Tensor:
    """What a kernel sees that takes channels-last images to have no gaps."""
    return as_if_contiguous(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def is_dense(tensor: Tensor) -> bool:
    """Whether it fills a stretch of memory without gaps, in any order of dimensions."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def is_channels_last(tensor: Tensor) -> bool:
    """Also if it has gaps, as a slice of the channels has."""
    return tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def one_in(count: int) -> bool:
    return not torch.randint(count, (), generator=noise, device="cpu")


def abort(message: str) -> NoReturn:
    """Ends the process by SIGABRT, as the real runtime does, but leaves no core file."""
    print(message, file=sys.stderr, flush=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    os.abort()
