"""Cambricon MLUs, through the `torch_mlu` plug-in."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any, Literal

import torch

from .base import Backend


class Mlu(Backend):
    name = device_type = "mlu"
    distributed_backend = "cncl"
    fork_safe_variable = "PYTORCH_CNDEV_BASED_MLU_CHECK"
    out_of_memory_texts = ("MLU out of memory.",)

    def is_present(self) -> bool:
        # transformers and accelerate import the plug-in as soon as they find it, and at once ask it things.
        return "torch_mlu" in sys.modules or importlib.util.find_spec("torch_mlu") is not None

    @property
    def module(self) -> Any:
        if not hasattr(torch, "mlu"):
            importlib.import_module("torch_mlu")
        return super().module

    def is_available(self) -> bool:
        return self.card_count() > 0

    def seems_idle(self) -> bool:
        if not hasattr(torch, "mlu"):  # importing the plug-in would change torch under a running program
            return True
        return self.is_available() and not (self.module.is_initialized() and self.allocated_memory())

    def why_no_autocast(self, dtype: torch.dtype) -> str | None:
        if dtype == torch.bfloat16 and not self.module.is_bf16_supported():
            return f"the {self.module.get_device_name()} has no bfloat16"
        return None

    def float64(self) -> Literal["rounded"]:
        return "rounded"

    def memory_bandwidth(self) -> float:
        """The MLU370 has LPDDR5. The other cards have HBM, and the MLU290's is the slowest of those."""
        return 307e9 if "370" in self.description() else 1228e9

    def has_tf32(self) -> bool:
        return True

    def allow_tf32(self, allowed: bool) -> None:
        torch.backends.mlu.matmul.allow_tf32 = allowed  # type: ignore[attr-defined]
        torch.backends.cnnl.allow_tf32 = allowed  # type: ignore[attr-defined]
