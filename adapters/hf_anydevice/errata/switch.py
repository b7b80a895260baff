"""Starts the watch over a device when its first tensor is made. Until then nothing is asked or written."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .. import _variables
from .._messages import warn
from ..backends import Backend
from ..ops.first_use import FirstUse
from ..patching import Patcher
from . import probing

if TYPE_CHECKING:
    from .watch import Watch

# By the backend's name.
watches: dict[str, Watch] = {}
_used: dict[str, torch.device] = {}


def turn_on(backend: Backend, patch: Patcher) -> None:
    def start(device: torch.device) -> None:
        try:
            from .watch import Watch

            _used[backend.name], watch = device, Watch(backend, _variables.skipped_fixes())
            patch.set_item(watches, backend.name, watch)
            patch.on_undo(watch.stop)
            watch.start(device)
        except Exception as error:  # the user's tensor is made whatever becomes of ours
            warn(
                f"could not find out which faults this device's kernels have ({type(error).__name__}: "
                f"{error}). Try `hf-anydevice doctor`."
            )

    if backend.name in _used:  # the fixes were taken off and put on again, so there may be tensors already
        start(_used[backend.name])
    else:
        key = torch._C._dispatch_key_for_device(backend.device_type)
        FirstUse(key, start, lambda: probing.thread.is_probing, patch)


def notice_new_operators(backend: Backend) -> None:
    if watch := watches.get(backend.name):
        watch.guard()
