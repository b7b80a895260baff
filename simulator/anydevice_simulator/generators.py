"""torch 2.4 asks no hook for a new CUDA or MPS generator: the branch is compiled in or out. This is ours."""

from __future__ import annotations

from typing import Any

import torch

from .native import assign, ops


def install(device_type: str) -> None:
    if torch.__version__ >= "2.6":
        return
    stock = torch.Generator

    class StandsForStock(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, stock)

        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            wanted = torch.device(device_type, device) if isinstance(device, int) else torch.device(device)
            if wanted.type != device_type:
                return stock(device)
            return ops.new_generator(-1 if wanted.index is None else wanted.index)

    assign(torch, Generator=StandsForStock("Generator", (), {"__module__": "torch"}))
