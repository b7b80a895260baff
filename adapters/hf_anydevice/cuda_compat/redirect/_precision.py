"""Redirects mixed precision, TF32, and the choice of attention kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...patching import Original, Patcher
from ._callers import called_by_script
from ._devices import Devices, rewrite_arguments
from ._tensors import replace


def install(devices: Devices, patch: Patcher) -> None:
    _forward_tf32(devices, patch)
    # Without it, as on MPS in torch 2.4, torch warns that CUDA's is off, and the script runs in float32.
    if torch.amp.autocast_mode.is_autocast_available(devices.type):
        _redirect_autocast(devices, patch)


def _redirect_autocast(devices: Devices, patch: Patcher) -> None:
    # The old spellings in torch.cuda.amp all end in these.
    rewrite_arguments(patch, torch.autocast, "__init__", device_type=devices.kind)
    for name in ("custom_fwd", "custom_bwd"):
        rewrite_arguments(patch, torch.amp, name, device_type=devices.kind)

    @patch.around(torch.amp.GradScaler, "__init__")
    def make_scaler(original: Original, self: Any, device: Any = "cuda", *more: Any, **options: Any) -> None:
        original(self, devices.kind(device) if devices.count else device, *more, **options)

    _answer_autocast_questions(devices, patch)


def _answer_autocast_questions(devices: Devices, patch: Patcher) -> None:
    def asking(stock: Original, general: Original) -> Callable[..., Any]:
        def question(*arguments: Any, **options: Any) -> Any:
            if not called_by_script():
                return stock(*arguments, **options)
            return general(devices.kind(arguments[0] if arguments else options.get("device_type", "cuda")))

        return question

    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    for name, general in (
        ("is_autocast_enabled", is_enabled),
        ("get_autocast_dtype", get_dtype),
        ("get_autocast_gpu_dtype", get_dtype),
    ):
        replace(torch, name, asking(getattr(torch, name), general), patch)


def _forward_tf32(devices: Devices, patch: Patcher) -> None:
    switches = type(torch.backends.cuda.matmul)
    stock_get, stock_set = switches.__getattr__, switches.__setattr__
    chosen: dict[str, Any] = {}

    def read(self: Any, name: str) -> Any:
        if name in chosen and called_by_script():
            return chosen[name]
        return stock_get(self, name)

    def write(self: Any, name: str, value: Any) -> None:
        is_ours = name == "allow_tf32" and called_by_script()
        if is_ours and devices.count and devices.backend.has_tf32():
            chosen[name] = value
            devices.backend.allow_tf32(value)
        else:
            stock_set(self, name, value)

    patch.set(switches, "__getattr__", read)
    patch.set(switches, "__setattr__", write)
