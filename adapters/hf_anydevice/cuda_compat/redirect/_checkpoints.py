"""Loads checkpoints that were saved on CUDA, or are mapped to it, onto this machine's device."""

from __future__ import annotations

from typing import Any

import torch
from torch import serialization

from ...patching import Original, Patcher
from ._devices import Devices, rewrite_arguments

# torch's own reader of CUDA tags has priority 20, and the lowest number goes first.
_PRIORITY = 19


def install(devices: Devices, patch: Patcher) -> None:
    def restore(storage: Any, location: str) -> Any:
        if not devices.is_cuda(location):
            return None
        try:
            target = str(devices[location])
        except RuntimeError as error:
            raise RuntimeError(f"{error} For a checkpoint, pass map_location='cuda:0' or 'cpu'.") from None
        return serialization.default_restore_location(storage, target)

    def tag_nothing(storage: Any) -> None:
        return None

    serialization.register_package(_PRIORITY, tag_nothing, restore)
    patch.on_undo(lambda: serialization._package_registry.remove((_PRIORITY, tag_nothing, restore)))

    def with_true_tags(map_location: Any) -> Any:
        """`{"cuda:0": "cuda:1"}` is also meant for the checkpoints that the script wrote here."""
        if not isinstance(map_location, dict):
            return map_location
        cuda_tags = filter(devices.is_cuda, map_location)
        return {**{tag.replace("cuda", devices.type): map_location[tag] for tag in cuda_tags}, **map_location}

    rewrite_arguments(patch, torch, "load", map_location=with_true_tags)
    if hasattr(torch.jit, "load"):  # until torch 2.15
        rewrite_arguments(patch, torch.jit, "load", map_location=devices.like)

    # `map_location=lambda storage, tag: storage.cuda(0)`
    for storages in (torch.UntypedStorage, torch.TypedStorage):

        @patch.around(storages, "cuda")
        def move(original: Original, self: Any, device: Any = None, non_blocking: bool = False) -> Any:
            moved = restore(getattr(self, "_untyped_storage", self), f"cuda:{devices.card(device)}")
            return self._new_wrapped_storage(moved) if isinstance(self, torch.TypedStorage) else moved
