"""What the rows of several subjects share."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

TORCH = "https://github.com/pytorch/pytorch"
ROCM = "https://github.com/ROCm"
HALVES = (torch.float16, torch.bfloat16)


def numbers(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """The same on every device, and drawn from no generator of the user's."""
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype).to(device)


def given(device: torch.device, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(device)


def soil(device: torch.device, count: int, dtype: torch.dtype = torch.float32) -> None:
    """Fresh memory is zero, and freed memory may hold the right answer. Either would hide a faulty kernel."""
    soiled = [torch.full((count,), 100, dtype=dtype, device=device) for _ in range(3)]
    del soiled


def always(*arguments: Any, **options: Any) -> bool:
    return True


def has_strided_input(*arguments: Any, **options: Any) -> bool:
    """An `out=` counts too."""
    for value in (*arguments, *options.values()):
        if isinstance(value, Tensor) and not value.is_contiguous():
            return True
    return False


def has_strided_target(target: Tensor, *arguments: Any, **options: Any) -> bool:
    return not target.is_contiguous()


_miopen_lock = threading.RLock()


def uses_miopen() -> bool:
    """Waits while another thread has switched it off for one call."""
    with _miopen_lock:
        return torch._C._get_cudnn_enabled()


def without_miopen(operator: Any, *arguments: Any, **options: Any) -> Any:
    """torch has only one switch for it, which holds for the whole process."""
    with _miopen_lock:
        was_on = uses_miopen()
        torch._C._set_cudnn_enabled(False)
        try:
            return operator(*arguments, **options)
        finally:
            torch._C._set_cudnn_enabled(was_on)
