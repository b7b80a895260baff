"""Switches for matrix products and attention."""

import torch
from torch.backends.cuda import (
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
)

__all__ = [
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "math_sdp_enabled",
    "matmul",
    "mem_efficient_sdp_enabled",
]


class _Matmul:
    __slots__ = ("_allowed",)

    def __init__(self) -> None:
        self._allowed = False

    @property
    def allow_tf32(self) -> bool:
        try:
            return self._allowed or torch.get_float32_matmul_precision() != "highest"
        except RuntimeError:  # `torch.backends.fp32_precision` was set, which torch_mlu does not know
            return False

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        self._allowed = allowed


matmul = _Matmul()
