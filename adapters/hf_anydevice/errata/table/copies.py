"""Copies from the device to the CPU. `.to()` and `.cpu()` end in `copy_` too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..row import Erratum, Known, Mend
from ._common import TORCH, numbers


def _in_two_steps(operator: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return target.copy_(source.contiguous().cpu())


def _converts_from_offset(target: Tensor, source: Tensor, *_: Any) -> bool:
    return target.is_cpu and target.dtype != source.dtype and source.storage_offset() > 0


def _narrows(target: Tensor, source: Tensor, *_: Any) -> bool:
    """The offset that matters is from the start of a page, so even a new tensor can have one."""
    return target.is_cpu and target.dtype != source.dtype and target.itemsize <= source.itemsize


def _is_to_float64(target: Tensor, *_: Any) -> bool:
    return target.is_cpu and target.dtype in (torch.float64, torch.complex128)


def _has_equal_gaps(target: Tensor, source: Tensor, *_: Any) -> bool:
    if not target.is_cpu or target.is_contiguous() or target.stride() != source.stride():
        return False
    span = 1 + sum((size - 1) * stride for size, stride in zip(target.shape, target.stride(), strict=True))
    return span > target.numel()


def _probe_narrowing(device: torch.device) -> Any:
    source = numbers(device, 8)
    return torch.zeros(10, dtype=torch.float16)[2:].copy_(source), source


def _probe_gaps(device: torch.device) -> Tensor:
    target = torch.zeros(16, dtype=torch.float32)
    target[::2].copy_(numbers(device, 16)[::2])
    return target


_REMEDY = "They are copied as they are, and converted on the CPU."

ERRATA = [
    Erratum(
        "converting-download-offset",
        "mps",
        f"{TORCH}/issues/194344",
        fault='Slices that change dtype on their way to the CPU, as in `x[64:].to("cpu", dtype)`, are read '
        "from the wrong address.",
        remedy=_REMEDY,
        known=Known("<2.14"),
        mends=[Mend("copy_", _converts_from_offset, _in_two_steps)],
        probe=lambda device: numbers(device, 512, dtype=torch.float16)[64:128].to("cpu", torch.float32),
    ),
    Erratum(
        "narrowing-download",
        "mps",
        f"{TORCH}/issues/189563",
        fault="Tensors that are copied to the CPU in another dtype, no wider than their own, are "
        "overwritten.",
        remedy=_REMEDY,
        known=Known("<2.14"),
        mends=[Mend("copy_", _narrows, _in_two_steps)],
        probe=_probe_narrowing,
    ),
    Erratum(
        "download-to-float64",
        "mps",
        f"{TORCH}/issues/197715",
        fault="Tensors that are copied to the CPU as float64 or complex128 never arrive.",
        remedy=_REMEDY,
        known=Known(">=2.14,<2.15"),
        mends=[Mend("copy_", _is_to_float64, _in_two_steps)],
        probe=lambda device: torch.zeros(8, dtype=torch.float64).copy_(numbers(device, 8)),
    ),
    Erratum(
        "download-with-gaps",
        "mps",
        f"{TORCH}/issues/189961",
        fault="A copy to the CPU between views with equal gaps, such as `x[::2]`, also writes into the gaps.",
        remedy="The source is made contiguous first.",
        known=Known("<2.14"),
        mends=[Mend("copy_", _has_equal_gaps, _in_two_steps)],
        probe=_probe_gaps,
    ),
]
