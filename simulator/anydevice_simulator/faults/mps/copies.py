"""Copies from the device to the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from ..call import Call
from ..catalogue import fault
from ..effects import host, is_dense, scramble

_PAGE = 2**14


def _is_download(call: Call) -> bool:
    return call.self.is_cpu and isinstance(call.src, Tensor) and bool(call.self.numel())


def _converts(call: Call) -> bool:
    return _is_download(call) and call.self.dtype != call.src.dtype


def _are_laid_out_alike(call: Call) -> bool:
    """Otherwise torch first gathers the source into a tensor of its own."""
    return (call.self.shape, call.self.stride()) == (call.src.shape, call.src.stride())


@fault("197715 197722", "copy", torch="==2.14")
def download_to_float64_unwritten(call: Call) -> None:
    """A copy into a CPU tensor of float64 or complex128 writes nothing."""
    if _is_download(call) and call.self.dtype in (torch.float64, torch.complex128):
        call.skip()


@fault("189961 189966", "copy", torch="<2.14")
def gapped_download_copies_gaps(call: Call) -> None:
    """A copy to the CPU between views with the same strides and gaps moves one unbroken stretch of memory."""
    if _is_download(call) and _are_laid_out_alike(call) and all(call.src.stride()) and not is_dense(call.src):
        stretch = ([call.src.numel()], [1])
        call.self.as_strided(*stretch).copy_(host(call.src).as_strided(*stretch))
        call.skip()


@fault("194344 194396", "copy", torch="<2.14")
def converting_download_offset(call: Call) -> None:
    """A copy to the CPU that changes the type reads a view with a storage offset from the wrong address."""
    if _converts(call) and call.src.storage_offset():
        scramble(call.result)


@fault("189563 189572", "copy", torch="<2.14")
def converting_download_overwrites_source(call: Call) -> None:
    """A copy to the CPU that changes to a type no wider writes the converted bytes over its source.

    Only a destination at the start of a page of memory is safe, so a fresh tensor is seldom safe.
    """
    narrows = _converts(call) and call.self.itemsize <= call.src.itemsize
    if narrows and call.self.data_ptr() % _PAGE and _are_laid_out_alike(call) and is_dense(call.src):
        converted, source = (part.as_strided([part.numel()], [1]) for part in (call.result, host(call.src)))
        source.view(torch.uint8)[: converted.nbytes] = converted.view(torch.uint8)
