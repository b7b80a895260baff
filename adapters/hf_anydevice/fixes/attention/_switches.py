"""Each fix is one reason to take a call, and is on for one type of device."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

device_types: dict[str, str] = {}


def is_on(fix: str, device: torch.device) -> bool:
    return device_types.get(fix) == device.type
